"""Drawing combinations from tables of choices. A combination is a tuple with one choice's name from each table."""

import itertools
import random

TRIES = 300


def at_random(tables, generator, kept=()):
    """Return a random combination that holds the choices in `kept`."""
    return tuple(next((name for name in kept if name in table), generator.choice([*table])) for table in tables)


def simplest(tables, combination, wanted):
    """Put each table's first choice into the combination, wherever `wanted` stays true."""
    for at, table in enumerate(tables):
        simpler = (*combination[:at], next(iter(table)), *combination[at + 1 :])
        if simpler != combination and wanted(simpler):
            combination = simpler
    return combination


def every_pair(tables, allowed, seed):
    """Return combinations in which every two choices meet: in an allowed combination, if one can be found."""
    generator = random.Random(seed)
    pairs = [pair for both in itertools.combinations(tables, 2) for pair in itertools.product(*both)]
    generator.shuffle(pairs)
    met = {name: set() for table in tables for name in table}
    combinations = []
    for first, second in pairs:
        if second in met[first]:
            continue
        for _ in range(TRIES):
            if allowed(combination := at_random(tables, generator, (first, second))):
                break
        else:
            kept = {first, second}
            combinations.append(simplest(tables, combination, lambda c, k=kept: k <= set(c) and not allowed(c)))
            continue
        for at, table in enumerate(tables):
            if combination[at] not in (first, second):
                others = set(combination)
                names = sorted(generator.sample([*table], len(table)), key=lambda name: len(met[name] & others))
                combination = next(filter(allowed, ((*combination[:at], n, *combination[at + 1 :]) for n in names)))
        for name in combination:
            met[name].update(combination)
        combinations.append(combination)
    return combinations
