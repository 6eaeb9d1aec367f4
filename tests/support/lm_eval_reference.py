"""lm-eval's log-likelihoods for SciQ, from its own task file's prompt and its own model wrapper."""

from pathlib import Path

import lm_eval
import numpy as np
import yaml
from lm_eval.api.instance import Instance
from lm_eval.models.huggingface import HFLM
from lm_eval.utils import apply_template

CHOICES = ("distractor1", "distractor2", "distractor3", "correct_answer")


def sciq_logprobs(lm, rows, batch_size):
    template = yaml.safe_load((Path(lm_eval.__file__).parent / "tasks/sciq/sciq.yaml").read_text())["doc_to_text"]
    pairs = [(apply_template(template, row), f" {row[name]}") for row in rows for name in CHOICES]
    requests = [Instance("loglikelihood", {}, pair, index) for index, pair in enumerate(pairs)]
    wrapper = HFLM(pretrained=lm.model, tokenizer=lm.tokenizer, batch_size=batch_size)
    return np.array([value for value, _ in wrapper.loglikelihood(requests, disable_tqdm=True)]).reshape(-1, 4)
