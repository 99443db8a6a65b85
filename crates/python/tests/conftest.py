import meshloom
import pytest
import torch

pytest.register_assert_rewrite("support")


@pytest.fixture(autouse=True)
def defaults():
    yield
    meshloom.configure()
    meshloom.disable_spmd()
    torch.compiler.reset()
