import pytest
import torch

from lightning_gradguard.tracing.fits import error_and_chance, fit_of


@pytest.mark.parametrize("shape", [(8, 5), (200, 3), (4, 3, 5, 5)])
@pytest.mark.parametrize("ignored", [-100, 2])
def test_the_quick_comparison_with_chance_agrees_with_the_whole_fit(shape, ignored):
    torch.manual_seed(0)
    logs, labels = torch.randn(shape).log_softmax(1), (torch.rand(shape[:1] + shape[2:]) > 0.8).long()
    labels[0] = ignored
    fit = fit_of("nll_loss", logs, labels, {"ignore_index": ignored}).result()
    quick = error_and_chance("nll_loss", logs, labels, ignored).result()
    assert quick == pytest.approx((fit.error, fit.chance), rel=1e-5)
