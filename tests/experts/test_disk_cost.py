"""How the disk tier's waits are moved out of the terms in which they fell."""

import numpy as np

from hotset.experts.disk import DiskCost
from hotset.plan.outcome import Outcome


def test_waits_get_a_term_of_their_own_and_the_original_is_left_alone():
    outcome = Outcome(np.int32([7]), {"expert_pool": 8.0, "python": 2.0}, {"pool_bytes": 5})
    cost = DiskCost({"disk_bytes": 9}, wait_seconds=4.0, copy_wait_seconds=1.0)
    charged = cost.added_to(outcome, copying_term="python")
    assert charged.seconds == {"expert_pool": 5.0, "python": 1.0, "disk_wait": 4.0}
    assert charged.counters == {"pool_bytes": 5, "disk_bytes": 9}
    assert (outcome.seconds, outcome.counters) == ({"expert_pool": 8.0, "python": 2.0}, {"pool_bytes": 5})
