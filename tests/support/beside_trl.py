"""What it takes for TRL's trainers to see the rows, and draw the samples, that our loop does with seed 0."""

import itertools
from unittest import mock

import numpy as np
import torch

from phasetrace.data.seeded_random import seed_of, shuffled, uniforms

PLAIN = {"bf16": False, "gradient_checkpointing": False, "use_cpu": True, "report_to": [], "disable_tqdm": True}


def in_our_order(rows, count, *, sampled):
    import datasets

    order = shuffled(len(rows), 0, count, seed_of("rollouts", 0) if sampled else 0)
    return datasets.Dataset.from_list([rows[index] for index in order])


def use_our_random_numbers(model, prompts, group_size):
    """`generate` still computes every distribution itself. Only the draw from it is replaced."""
    generate, batches = model.generate, itertools.count()

    def replacement(**inputs):
        seed, positions = seed_of(0, next(batches) * prompts), itertools.count()
        keys = np.array(
            [seed_of(seed, index, draw) for index in range(prompts) for draw in range(group_size)], np.uint64
        )

        def draw(probabilities, num_samples):
            totals = probabilities.cumsum(dim=1, dtype=torch.float64)
            chances = torch.tensor(uniforms(keys, next(positions)))[:, None]
            return torch.searchsorted(totals, chances * totals[:, -1:], right=True)

        with mock.patch.object(torch, "multinomial", draw):
            return generate(**inputs)

    model.generate = replacement
