"""The rule that picks a variant."""

import math
import re
import zlib
from collections import Counter

import pytest

from headrace.schemas.service.choice import Choice, seed_of
from headrace.schemas.service.service import Service
from tests.support.processes import ROOT

KEYS = [f"user-{number}".encode() for number in range(100_000)]


def choice_of(**variants):
    workflow = {"inputs": {"x": "str"}, "nodes": {"n": {"op": "o", "reads": "request"}}, "outputs": {"y": "n.y"}}
    specs = {name: spec if isinstance(spec, dict) else {"weight": spec} for name, spec in variants.items()}
    endpoints = {"embed": {"workflow": "w", "variants": specs}}
    service = Service.from_dict({"name": "s", "workflows": {"w": workflow}, "endpoints": endpoints})
    return Choice("embed", service.endpoint("embed").variants)


def chosen(choice, keys=KEYS):
    return [choice.variants[index].name for index in choice.choose_untagged(list(map(seed_of, keys)))]


@pytest.mark.parametrize("weights", [{"a": 90, "b": 10}, {"a": 99, "b": 1}, {"a": 50, "b": 30, "c": 20, "d": 0}])
def test_the_split_is_within_one_point_of_the_weights(weights):
    counts = Counter(chosen(choice_of(**weights)))
    assert all(abs(counts[name] / 1000 - weight) < (1 if weight else 1e-9) for name, weight in weights.items())


@pytest.mark.parametrize("after", [{"stable": 80, "canary": 20}, {"canary": 20, "stable": 90}])
def test_raising_the_canary_moves_keys_only_towards_it(after):
    moves = set(zip(chosen(choice_of(stable=90, canary=10)), chosen(choice_of(**after)), strict=True))
    assert moves == {("stable", "stable"), ("canary", "canary"), ("stable", "canary")}


def test_one_key_at_a_time_and_a_choice_among_fewer_agree_with_the_whole():
    choice, keys = choice_of(a=5, b=3, c=2), KEYS[:5000]
    whole = chosen(choice, keys)
    assert [choice.variants[choice.choose(seed_of(key), {})].name for key in keys] == whole
    assert all(one in ("a", fewer) for one, fewer in zip(whole, chosen(choice_of(b=3, c=2), keys), strict=True))


def test_a_match_takes_its_requests_and_no_others():
    choice = choice_of(
        usual=1, europe={"match": {"region": ["eu", "uk"], "tier": 1}}, off={"match": {"x": "y"}, "weight": 0}
    )
    tags = [{}, {"region": "uk"}, {"region": "uk", "tier": "1"}, {"region": "us", "tier": "1"}, {"x": "y"}]
    assert [choice.choose(7, one) for one in tags] == [0, 0, 1, 0, 0]


def test_the_documented_vectors_follow_from_the_documented_rule_and_from_the_code():
    rows = re.findall(
        r"\| `(.+)` \| (\d+) \| (0\.\d+) \| (0\.\d+) \| (\w+) \| (\w+) \|", (ROOT / "docs/variants.md").read_text()
    )
    assert len(rows) >= 5
    for key, seed, *draws, at_ten, at_fifty in rows:
        assert zlib.crc32(key.encode()) == int(seed)
        for name, draw in zip(("stable", "canary"), draws, strict=True):
            z = int(seed) * 2**32 + zlib.crc32(f"embed/{name}".encode())
            z = (z ^ (z >> 30)) * 0xBF58476D1CE4E5B9 % 2**64
            z = (z ^ (z >> 27)) * 0x94D049BB133111EB % 2**64
            assert math.isclose((((z ^ (z >> 31)) >> 12) + 0.5) / 2**52, float(draw), abs_tol=1e-9)
        for canary, expected in ((10, at_ten), (50, at_fifty)):
            assert chosen(choice_of(stable=100 - canary, canary=canary), [key.encode()]) == [expected]
