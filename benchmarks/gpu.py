"""On a GPU: features beside the usual recipe, and sampling beside `generate`, for models of random weights.

`make gpu-check` runs it. It needs no network. `--tiny` only shows that the script works, on any CUDA device.
"""

import sys
import time

import numpy as np
import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

from phasetrace import LM, Geometry
from phasetrace.models.device_memory import free_bytes, release_memory
from phasetrace.models.precision import default_dtype, use_compute_dtype

IS_TINY = "--tiny" in sys.argv
# Width, blocks, heads and inner width, as pythia-1b's and pythia-6.9b's.
SIZES = {"tiny": (64, 2, 4, 256)} if IS_TINY else {"1B": (2048, 16, 8, 8192), "7B": (4096, 32, 32, 16384)}
VOCABULARY, LENGTH, TEXTS, PAPER_TEXTS, SIDE = (500, 32, 16, 200, 64) if IS_TINY else (50_000, 512, 256, 15_000, 8192)
PROMPTS, SAMPLES, NEW_TOKENS = (2, 2, 4) if IS_TINY else (4, 32, 128)
GPU = torch.device("cuda", 0)


def seconds(work):
    torch.cuda.synchronize()
    started = time.perf_counter()
    work()
    torch.cuda.synchronize()
    return time.perf_counter() - started


def texts_of(count, length):
    ids = np.random.default_rng(length).integers(VOCABULARY, size=(count, length))
    return [" ".join(f"w{token}" for token in row) for row in ids]


def built(width, blocks, heads, inner):
    backend = Tokenizer(models.WordLevel({f"w{index}": index for index in range(VOCABULARY)}, unk_token="w0"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    shape = {
        "hidden_size": width,
        "num_hidden_layers": blocks,
        "num_attention_heads": heads,
        "intermediate_size": inner,
    }
    # With no EOS, every sample has the same length on both sides.
    config = transformers.GPTNeoXConfig(vocab_size=VOCABULARY, bos_token_id=None, eos_token_id=None, **shape)
    with GPU:
        model = transformers.AutoModelForCausalLM.from_config(config).eval()
    return model, transformers.PreTrainedTokenizerFast(tokenizer_object=backend)


def peak(model, dtype):
    """Operations a second in large products."""
    matrix = torch.randn(SIDE, SIDE, device=GPU, dtype=model.dtype)
    with use_compute_dtype(model, dtype):
        return max(
            20 * 2 * SIDE**3 / seconds(lambda: [(matrix @ matrix)[0, 0].clone() for _ in range(20)]) for _ in range(2)
        )


def recipe(model, tokenizer, texts):
    """As the paper's code does it: a text at a time, with all hidden states and the logits."""
    with torch.no_grad(), use_compute_dtype(model, "float32"):
        for text in texts:
            ids = tokenizer(text, return_tensors="pt")["input_ids"].to(GPU)
            model(ids, output_hidden_states=True).hidden_states[-1][0, -1].float().cpu()


def generated(model, tokenizer, prompts):
    ids = tokenizer(prompts, return_tensors="pt")["input_ids"].to(GPU)
    how = {"do_sample": True, "top_k": 0, "max_new_tokens": NEW_TOKENS, "num_return_sequences": SAMPLES}
    for row in ids.split(1):
        model.generate(row, attention_mask=torch.ones_like(row), pad_token_id=0, **how)


def report(name, model, tokenizer, dtype):
    lm, texts, prompts = LM(model, tokenizer), texts_of(TEXTS, LENGTH), texts_of(PROMPTS, LENGTH // 4)
    config, few = model.config, texts[: TEXTS // 8]
    weights = sum(parameter.numel() for parameter in model.gpt_neox.layers.parameters())
    # A plain pass through all blocks, with the causal half of attention.
    operations = (2 * weights + 2 * config.num_hidden_layers * config.hidden_size * LENGTH) * LENGTH
    recipe(model, tokenizer, few[:1])
    usual = seconds(lambda: recipe(model, tokenizer, few)) / len(few)
    with use_compute_dtype(model, dtype):
        lm.features(few), lm.sample(prompts[:1], 2, max_new_tokens=2), generated(model, tokenizer, prompts[:1])
        ours = seconds(lambda: lm.features(texts)) / len(texts)
        sampling = seconds(lambda: lm.sample(prompts, SAMPLES, max_new_tokens=NEW_TOKENS))
        generating = seconds(lambda: generated(model, tokenizer, prompts))
        # The statistics do not depend on the texts' length, so short ones stand in, and their features are taken off.
        short = texts_of(PAPER_TEXTS, 4)
        statistics = seconds(lambda: Geometry(short)(lm)) - seconds(lambda: lm.features(short))
    checkpoint, best = PAPER_TEXTS * ours + statistics, peak(model, dtype)
    print(
        f"{name} in {dtype}: features {LENGTH / ours:,.0f} tokens/s, {usual / ours:.1f} times the recipe, "
        f"{operations / ours / best:.0%} of the peak of {best / 1e12:,.1f} TFLOP/s. "
        f"A checkpoint of {PAPER_TEXTS:,} texts takes {checkpoint:,.0f} s, "
        f"with {statistics:.1f} s of statistics ({statistics / checkpoint:.1%}). "
        f"Sampling {PROMPTS * SAMPLES * NEW_TOKENS / sampling:,.0f} tokens/s, "
        f"{generating / sampling:.1f} times generate. "
        f"Dropped: {[key for key, outcome in lm.self_checks.outcomes.items() if outcome != 'used'] or 'nothing'}.",
        flush=True,
    )


def main():
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, transformers {transformers.__version__}")
    for name, (width, blocks, heads, inner) in SIZES.items():
        release_memory()
        if 1.6 * 4 * (blocks * width * (4 * width + 2 * inner) + 2 * VOCABULARY * width) > free_bytes(GPU):
            print(f"{name} is left out: in float32 it does not fit beside its batches.")
            continue
        model, tokenizer = built(width, blocks, heads, inner)
        report(name, model, tokenizer, default_dtype(GPU))
        report(name, model.to(torch.bfloat16), tokenizer, "bfloat16")
        del model


if __name__ == "__main__":
    main()
