"""Feature extraction beside the usual recipe and a plain loop, on the CPU in float32.

phasetrace runs before and after the other two, and its mean is compared, in case the machine's speed drifts.
"""

import argparse
import re
import time

import numpy as np
import torch

from phasetrace import LM
from phasetrace.data.probes.probe_texts import read_probe

TEXTS = {"EleutherAI/pythia-70m": 256, "HuggingFaceTB/SmolLM2-135M": 128}
MAX_TOKENS = 512


@torch.inference_mode()
def usual_recipe(lm, texts):
    """Padded batches of 16 through the whole model, with output_hidden_states."""
    rows = []
    for start in range(0, len(texts), 16):
        options = {"padding": True, "truncation": True, "max_length": MAX_TOKENS, "return_tensors": "pt"}
        batch = lm.tokenizer(texts[start : start + 16], **options)
        states = lm.model(**batch, output_hidden_states=True).hidden_states[-1]
        rows.append(states[range(len(states)), batch["attention_mask"].sum(dim=1) - 1])
    return torch.cat(rows).numpy()


@torch.inference_mode()
def plain_loop(lm, texts):
    """One text at a time, without the head or the cache."""
    batches = (lm.tokenizer(text, truncation=True, max_length=MAX_TOKENS, return_tensors="pt") for text in texts)
    return np.stack([lm.model.base_model(batch["input_ids"], use_cache=False)[0][0, -1] for batch in batches])


def phasetrace(lm, texts):
    """Tokenising and the self-check included, as for a checkpoint that was just loaded."""
    return LM(lm.model, lm.tokenizer).features(texts, MAX_TOKENS)


def matmul_peak():
    """The best rate of any single large product, in operations a second."""
    best = 0
    for rows, inner, columns in [(2048, 2048, 2048), (2048, 512, 2048), (4096, 1024, 1024)] * 5:
        left, right = torch.randn(rows, inner), torch.randn(columns, inner)
        start = time.perf_counter()
        torch.nn.functional.linear(left, right)
        best = max(best, 2 * rows * inner * columns / (time.perf_counter() - start))
    return best


def operations_a_token(lm):
    """In the linear layers that every token needs: all of the earlier blocks, and the last one's keys and values."""
    *earlier, last = lm.model.base_model.layers
    weights = [weight for block in earlier for weight in block.parameters()]
    weights += [weight for name, weight in last.named_parameters() if re.search("[kv]_proj|query_key_value", name)]
    return 2 * sum(weight.numel() for weight in weights if weight.ndim == 2)


def compare(name, texts):
    lm = LM.load(name, device="cpu")
    lm.tokenizer.pad_token, lm.tokenizer.padding_side = lm.tokenizer.eos_token, "right"
    tokens = sum(min(len(ids), MAX_TOKENS) for ids in lm.tokenizer(texts, verbose=False)["input_ids"])
    seconds, results, peak = {usual_recipe: [], plain_loop: [], phasetrace: []}, {}, 0
    for way in seconds:
        way(lm, texts[:2])
    for way in (phasetrace, usual_recipe, plain_loop, phasetrace):
        start = time.perf_counter()
        results[way] = way(lm, texts)
        seconds[way].append(time.perf_counter() - start)
        peak = max(peak, matmul_peak())
    ours = np.mean(seconds[phasetrace])
    print(f"{name}: {len(texts)} texts, {tokens:,} tokens, {torch.get_num_threads()} threads")
    for way, times in seconds.items():
        rates = " and ".join(f"{tokens / taken:,.0f}" for taken in times)
        print(f"  {way.__name__}: {rates} tokens/s; phasetrace is {np.mean(times) / ours:.2f} times as fast")
    share = tokens * operations_a_token(lm) / ours / peak
    print(f"  linear layers over the whole time: {share:.0%} of the matrix-multiply peak of {peak / 1e9:.0f} GFLOP/s")
    errors = np.linalg.norm(results[phasetrace] - results[plain_loop], axis=1)
    errors /= np.linalg.norm(results[plain_loop], axis=1)
    # The plain loop may stop inside a character, where phasetrace goes back to the last whole one.
    cut = lm.tokenizer.batch_decode(lm.tokenizer(texts, truncation=True, max_length=MAX_TOKENS)["input_ids"])
    errors = errors[[not text.endswith("\ufffd") for text in cut]]
    print(f"  largest relative difference from the plain loop, on {len(errors)} texts: {errors.max():.1e}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("texts", help="web text, such as the first 1,000 documents of C4")
    source = parser.parse_args().texts
    for model, count in TEXTS.items():
        compare(model, list(read_probe(source, limit=count).texts))
