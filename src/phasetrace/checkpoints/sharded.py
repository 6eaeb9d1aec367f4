"""Checkpoints that a sharded training left in pieces, and the command that makes a model of each kind."""

from pathlib import Path
from shlex import quote

from phasetrace.checkpoints.names import stage_and_step


def how_to_merge(source: Path) -> str | None:
    """For a folder with no weights. verl puts its config in a folder `huggingface`, beside the pieces or deeper."""
    if not source.is_absolute():
        return None
    step = next((one for one in [source, *source.parents[:3]] if stage_and_step(one.name)[1] is not None), source)
    for actor in dict.fromkeys([step / "actor", step, source.parent]):
        fsdp = any(actor.glob("model_world_size_*_rank_*.pt"))
        if fsdp or any((actor / inner / "dist_ckpt").is_dir() for inner in ("", "model")):
            target = source if source.name == "huggingface" else actor / "huggingface"
            places = f"--local_dir {quote(str(actor))} --target_dir {quote(str(target))}"
            return _advice(
                "verl's", f"python -m verl.model_merger merge --backend {'fsdp' if fsdp else 'megatron'} {places}"
            )
    also = "" if (source / "config.json").exists() else " Copy the model's config.json there too."
    if (pieces := source / "pytorch_model_fsdp_0").is_dir():
        return _advice("FSDP's", f"accelerate merge-weights {quote(str(pieces))} {quote(str(source))}") + also
    if (script := source / "zero_to_fp32.py").exists():
        return _advice("DeepSpeed's", f"python {quote(str(script))} {quote(str(source))} {quote(str(source))}") + also
    return None


def _advice(whose: str, command: str) -> str:
    return f"Its weights are in {whose} shards. Merge them with `{command}`, and run again."
