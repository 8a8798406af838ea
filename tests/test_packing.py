import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st

from skipnorm.packing import pack


@given(st.lists(st.lists(st.integers(0, 99), max_size=9), max_size=6))
def test_packing_keeps_every_sequence(sequences):
    tokens, layout = pack(np.array(sequence, np.int32) for sequence in sequences)
    assert [
        tokens[start:end].tolist() for start, end in zip(layout.offsets, layout.offsets[1:], strict=False)
    ] == sequences
    assert layout.positions.tolist() == [place for sequence in sequences for place in range(len(sequence))]
    means = [np.mean(sequence) if sequence else 0.0 for sequence in sequences]
    torch.testing.assert_close(layout.mean(tokens.double()[:, None])[:, 0], torch.tensor(means, dtype=torch.float64))
