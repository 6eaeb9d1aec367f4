"""Recognise the per-rank shards that verl, FSDP and DeepSpeed save, and name the command that merges them."""

from pathlib import Path
from shlex import quote

from phasetrace.data.step_names import stage_and_step


def how_to_merge(source: Path) -> str | None:
    """Return a message with the command that merges a folder's per-rank shards, or None if it has no such shards."""
    if not source.is_absolute():
        return None
    # verl puts its config in a folder `huggingface`, beside the shards or deeper.
    step = next((path for path in [source, *source.parents[:3]] if stage_and_step(path.name)[1] is not None), source)
    for actor in dict.fromkeys([step / "actor", step, source.parent]):
        backend = "fsdp" if any(actor.glob("model_world_size_*_rank_*.pt")) else "megatron"
        if backend == "fsdp" or any((actor / inner / "dist_ckpt").is_dir() for inner in ("", "model")):
            target = source if source.name == "huggingface" else actor / "huggingface"
            folders = f"--local_dir {quote(str(actor))} --target_dir {quote(str(target))}"
            return _advice("verl's", f"python -m verl.model_merger merge --backend {backend} {folders}")
    also = "" if (source / "config.json").exists() else " Copy the model's config.json there too."
    if (shards := source / "pytorch_model_fsdp_0").is_dir():
        return _advice("FSDP's", f"accelerate merge-weights {quote(str(shards))} {quote(str(source))}") + also
    if (script := source / "zero_to_fp32.py").exists():
        return _advice("DeepSpeed's", f"python {quote(str(script))} {quote(str(source))} {quote(str(source))}") + also
    return None


def _advice(whose: str, command: str) -> str:
    return f"Its weights are in {whose} shards. Merge them with `{command}`, and run again."
