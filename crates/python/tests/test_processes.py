"""What takes a process of its own: signals, failures, other backends, memory and `mpirun`."""

import os
import pathlib
import shutil
import signal
import subprocess
import sys
import textwrap

import pytest

HERE = pathlib.Path(__file__).parent


def start(script, launcher=(), **variables):
    command = [
        *launcher,
        sys.executable,
        "-c",
        "import meshloom, torch\n" + textwrap.dedent(script),
    ]
    environment = os.environ | {"PYTHONPATH": str(HERE)} | variables
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen(command, env=environment, text=True, **pipes)


def output_of(process):
    output, errors = process.communicate(timeout=300)
    assert process.returncode == 0, errors
    return output.split()


def test_ctrl_c_interrupts_a_step_and_loses_nothing():
    process = start("""
        import signal
        # A shell's background job starts with the signal ignored.
        signal.signal(signal.SIGINT, signal.default_int_handler)
        x = torch.eye(3000).to("meshloom")
        for _ in range(8):
            x = x @ x
        print("started", flush=True)
        try:
            meshloom.sync()
        except KeyboardInterrupt:
            print("interrupted")
        print(x.sum().item())
    """)
    assert process.stdout.readline() == "started\n"
    with pytest.raises(subprocess.TimeoutExpired):
        process.wait(0.1)
    process.send_signal(signal.SIGINT)
    assert output_of(process) == ["interrupted", "3000.0"]


def test_an_exception_in_the_backward_pass_is_an_exception():
    process = start("""
        class Failing(torch.autograd.Function):
            forward = staticmethod(lambda ctx, x: x * 2)
            backward = staticmethod(lambda ctx, gradient: 1 / 0)

        def hooked(x):
            x.register_hook(lambda gradient: 1 / 0)
            return x

        def hooked_late(x):
            x.register_post_accumulate_grad_hook(lambda x: 1 / 0)
            return x

        def hooked_node(x):
            x = x * 2
            x.grad_fn.register_hook(lambda *_: 1 / 0)
            return x

        for spoil in [Failing.apply, hooked, lambda x: hooked(x * 2), hooked_late, hooked_node]:
            x = torch.ones(2, device="meshloom", requires_grad=True)
            try:
                spoil(x).sum().backward()
            except ZeroDivisionError:
                print("raised")
    """)
    assert output_of(process) == ["raised"] * 5


def test_the_state_is_donated():
    process = start("""
        import resource
        torch.optim.AdamW([torch.zeros(1)])
        with torch.device("meshloom"):
            model = torch.nn.Sequential(*(torch.nn.Linear(2048, 2048) for _ in range(12)))
        before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        optimizer = torch.optim.AdamW(model.parameters())
        for _ in range(4):
            model(torch.ones(2, 2048).to("meshloom")).sum().backward()
            optimizer.step()
            optimizer.zero_grad()
        meshloom.sync()
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        print((peak - before) * 1024 / sum(p.nbytes for p in model.parameters()))
    """)
    # The weights and two moments. Without donation there would be six such.
    assert float(output_of(process)[0]) < 4


TRAINS = """
    from support import by_rows, compare, decoder, mesh
    on = mesh(stage=2, x=2)
    compare(decoder(), lambda model: meshloom.distribute_module(model, on, "auto"), by_rows(on))
    def layout(model):
        return meshloom.Pipeline(meshloom.distribute_module(model, on, "fsdp"), on, None, 3)
    compare(decoder(), layout, by_rows(on))
    print(f"{meshloom.process_index()}/{meshloom.process_count()}\\n", end="")
"""


@pytest.mark.parametrize("backend", ["reference", "xla-cpu"])
def test_other_backends(backend):
    process = start(TRAINS, MESHLOOM_BACKEND=backend)
    output, errors = process.communicate(timeout=300)
    if "xtask plugins" in errors:
        pytest.skip("XLA's CPU plugin is not installed")
    assert output.split() == ["0/1"], errors


def test_mpirun():
    if not shutil.which("mpirun"):
        pytest.skip("there is no mpirun")
    launcher = """mpirun -np 2 --allow-run-as-root --oversubscribe --bind-to none --mca btl self,tcp
        --mca btl_tcp_if_include lo --mca oob_tcp_if_include lo"""
    process = start(TRAINS, launcher.split())
    output, errors = process.communicate(timeout=300)
    if "built without MPI" in errors:
        pytest.skip("the package was built without the feature `mpi`")
    assert sorted(output.split()) == ["0/2", "1/2"], errors
