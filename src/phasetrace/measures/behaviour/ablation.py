from phasetrace.measures.behaviour.intervention import Ablation as Ablation  # noqa  # TEMP
