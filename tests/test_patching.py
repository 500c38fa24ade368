import copy
import inspect
import pickle

import pytest

from allennlp_clip.patching import Patch, Patches


class Counter:
    def __init__(self):
        self.total = 0

    def add(self, amount):
        self.total += amount


def doubled(add, amount):
    add(2 * amount)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda each: pickle.loads(pickle.dumps(each))])
def test_a_copy_has_its_own_method_and_never_reaches_the_original(clone):
    original = Counter()
    Patch(original, "add", doubled)
    Patch(original, "add", doubled)
    copied = clone(original)
    copied.add(1)
    original.add(10)
    assert (copied.total, original.total) == (1, 40)
    assert list(inspect.signature(original.add).parameters) == ["amount"]


@pytest.mark.parametrize("order", [(0, 1), (1, 0)])
def test_patches_come_off_in_any_order(order):
    counter, owners = Counter(), [Patches(), Patches()]
    for patches in owners:
        patches.add(counter, "add", doubled)
    owners[order[0]].remove()
    counter.add(1)
    owners[order[1]].remove()
    assert vars(counter) == {"total": 2}
