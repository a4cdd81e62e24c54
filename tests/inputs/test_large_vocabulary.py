import torch

from converter_tests.core.sample import Sample, SampleKind
from converter_tests.inputs.probes import make_probes
from converter_tests.model.flat import Flat


class Words(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.table = torch.nn.Embedding(30522, 4)

    def forward(self, ids):
        return self.table(ids).mean(1)


def test_a_small_id_beside_a_large_one_is_not_taken_for_a_size():
    ids = (torch.tensor([[101, 1, 2003, 25000, 102, 0]]),)
    flat = Flat(Words(), (ids, {}))
    probing = make_probes(flat, [Sample("1", SampleKind.GIVEN, "", ids, flat.evaluate(ids))], {}, lambda probe: True)
    assert "ids/holding-30521" in [probe.id for probe in probing.samples]
