import torch

from lightning_gradguard.tracing.eager import eager


def test_blocks_that_end_in_the_order_they_began_leave_the_stance_as_it_was():
    compiling = torch.compile(lambda x: x + torch.compiler.is_compiling(), backend="eager")
    first, second = eager(), eager()
    first.__enter__()
    second.__enter__()
    first.__exit__(None, None, None)
    assert compiling(torch.zeros(())) == 0
    second.__exit__(None, None, None)
    assert compiling(torch.zeros(())) == 1
