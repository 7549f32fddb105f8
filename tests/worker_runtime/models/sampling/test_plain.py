import pytest
import torch

from worker_runtime.models.sampling import cpu_sampling, plain


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_torch_picks_the_tokens_that_numpy_does(dtype):
    rows, generator = 400, torch.Generator().manual_seed(0)

    def any_of(*values, **keywords):
        which = torch.randint(len(values), [rows], generator=generator)
        return torch.tensor(values, **keywords)[which]

    logits = (3 * torch.randn(rows, 300, generator=generator)).to(dtype)
    logits[:, ::7] = -torch.inf
    given = (
        logits,
        any_of(0.0, 1e-30, 0.7, 5.0, 1e9),
        any_of(0, 2, 40, 299, dtype=torch.int32),
        any_of(1.0, 0.9, 0.3, 1e-9),
        torch.randint(-(2**63), 2**63 - 1, [rows], generator=generator),
    )
    assert plain.pick_in_torch(*given).tolist() == cpu_sampling.pick(*given).tolist()
