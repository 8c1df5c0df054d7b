"""The states of Python's, numpy's and torch's generators, as JSON values."""

import contextlib
import random
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch

GLOBAL: dict[str, Any] = {"python": random, "numpy": np.random, "torch": torch.default_generator}


def generators_of(owners: list[Any]) -> dict[str, Any]:
    """Return the generators that `owners` keep as attributes."""
    kinds = random.Random | np.random.Generator | np.random.RandomState | torch.Generator
    return {
        f"{number}.{name}": value
        for number, owner in enumerate(owners)
        for name, value in getattr(owner, "__dict__", {}).items()
        if isinstance(value, kinds) and not isinstance(value, random.SystemRandom) and value is not GLOBAL["torch"]
    }


def states_of(generators: Mapping[str, Any]) -> dict[str, Any]:
    return {name: _state_of(generator) for name, generator in generators.items()}


def restore(generators: Mapping[str, Any], states: Mapping[str, Any]) -> None:
    """Put each of the generators that `states` names into that state."""
    for name in generators.keys() & states.keys():
        generator, state = generators[name], states[name]
        if isinstance(generator, torch.Generator):
            generator.set_state(torch.frombuffer(bytearray.fromhex(state), dtype=torch.uint8))
        elif isinstance(generator, np.random.Generator):
            generator.bit_generator.state = state
        elif hasattr(generator, "setstate"):
            generator.setstate((state[0], tuple(state[1]), state[2]))
        else:
            generator.set_state(state)


@contextlib.contextmanager
def standing_in(states: dict[str, Any]) -> Iterator[None]:
    """Run with the global generators in `states`, and update `states`. Then put back the caller's own."""
    generators = {name: GLOBAL[name] for name in states}
    callers = states_of(generators)
    try:
        restore(generators, states)
        yield
    finally:
        states.update(states_of(generators))
        restore(generators, callers)


def _state_of(generator: Any) -> Any:
    if isinstance(generator, torch.Generator):
        return generator.get_state().numpy().tobytes().hex()
    if isinstance(generator, np.random.Generator):
        return _plain(generator.bit_generator.state)
    return generator.getstate() if hasattr(generator, "getstate") else _plain(generator.get_state(legacy=False))


def _plain(state: Any) -> Any:
    if isinstance(state, Mapping):
        return {key: _plain(value) for key, value in state.items()}
    return state.tolist() if isinstance(state, np.ndarray) else state
