from collections import Counter
from itertools import pairwise

from hypothesis import given
from hypothesis import strategies as st

from headrace.worker.group.assignor import Candidate, Offer, deal

PARTITIONS = [("t", number) for number in range(12)]
TAGS = {"stable": frozenset(range(7)), "canary": frozenset({7, 8})}


def member(*tags, owned=(), layout=TAGS):
    offers = [Offer("t", tag, layout.get(tag, frozenset(range(9))), tag not in layout) for tag in tags]
    return Candidate(offers, frozenset(("t", number) for number in owned))


@given(st.lists(st.sets(st.sampled_from(["stable", "canary", "rest"]), min_size=1), min_size=1, max_size=6))
def test_each_tags_partitions_go_evenly_round_the_members_that_offer_it(offered):
    owners = deal(PARTITIONS, {f"m{at}": member(*tags) for at, tags in enumerate(offered)})
    for tag, numbers in {**TAGS, "rest": range(9, 12)}.items():
        able = {f"m{at}" for at, tags in enumerate(offered) if tag in tags}
        dealt = [owners.get(("t", number)) for number in sorted(numbers)]
        assert set(dealt) <= (able or {None})
        counts = [Counter(dealt)[name] for name in able or [None]]
        assert max(counts) - min(counts) <= 1
        assert len(able) < 2 or all(first != second for first, second in pairwise(dealt))


def test_a_retagged_partition_stays_with_its_owner_until_that_leaves():
    new = member("canary", layout={"canary": frozenset({6, 7, 8})})
    assert deal(PARTITIONS, {"a-new": new, "old": member("stable", owned=range(7))})["t", 6] == "old"
    assert deal(PARTITIONS, {"a-new": new})["t", 6] == "a-new"
