"""Makes gloo's groups pass for NCCL's, and holds their users to NCCL's rules.

- A group's first call must involve all its ranks (`batch_isend_irecv` in PyTorch's manual). In a
  mixed group, collectives of Python objects go by gloo, so they do not count.
- A group runs a rank's transfers in order, so one that waits holds up all that follow.
- Sparse tensors cannot be sent or reduced.
- Every process of the job must make every group.
"""

import collections
import contextlib

import pytest
import torch.distributed as dist


class Record:
    def __init__(self):
        self.started = set()
        self.queues = collections.defaultdict(set)  # the directions and peers that share a group
        self.made = []


@contextlib.contextmanager
def posing_as_nccl():
    record = Record()

    def collective(real, position):
        def call(*arguments, group=None, **options):
            assert not arguments[position].is_sparse
            record.started.add(group or dist.group.WORLD)
            return real(*arguments, group=group, **options)

        return call

    def transfer(operations, real=dist.batch_isend_irecv):
        for each in operations:
            assert each.group in record.started, "only some ranks make the group's first call"
            assert not each.tensor.is_sparse and each.tensor.is_contiguous()
            record.queues[each.group].add((each.op.__name__, each.peer))
        return real(operations)

    def new_group(ranks, *arguments, real=dist.new_group):
        record.made.append(ranks)
        return real(ranks, *arguments)

    with pytest.MonkeyPatch.context() as patch:
        # As for a default or mixed group, `get_backend` does not say "nccl".
        patch.setattr(dist, "get_backend_config", lambda group=None: "cpu:nccl")
        patch.setattr(dist, "batch_isend_irecv", transfer)
        patch.setattr(dist, "new_group", new_group)
        for name, position in (("all_reduce", 0), ("broadcast", 0), ("all_gather", 1)):
            patch.setattr(dist, name, collective(getattr(dist, name), position))
        yield record

    everyone = [None] * dist.get_world_size()
    dist.all_gather_object(everyone, record.made)
    assert all(made == record.made for made in everyone), "not every process made every group"
