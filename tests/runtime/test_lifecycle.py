"""Starting, forking, Ctrl-C and exit. Each test is a program of its own."""

import os
import subprocess
import sys
import textwrap

PRELUDE = """
import os, signal, sys, threading
import pytest, torch
import lazuli
from lazuli import metrics, runtime

def products(count, size=512):
    "Work that grows with both arguments. The result is all ones."
    # XLA would fold the products of a constant, and an upload that nothing names would end the step.
    x = upload = torch.ones(size, size).to("xla")
    for _ in range(count):
        x = x @ x / size
    return x
"""


def run_program(source, exit_code=0):
    environment = {name: value for name, value in os.environ.items() if name != "CPU_NUM_DEVICES"}
    done = subprocess.run(
        [sys.executable, "-c", PRELUDE + textwrap.dedent(source)],
        capture_output=True,
        text=True,
        timeout=180,
        env=environment,
    )
    assert done.returncode == exit_code, done.stderr
    return done


def test_the_runtime_starts_at_the_first_use_from_the_environment_of_that_moment():
    run_program("""
        torch.manual_seed(7)
        torch.ones(1, requires_grad=True).sum().backward()
        lazuli.attach()
        lazuli.attach()
        assert torch.xla.initial_seed() == 7
        torch.manual_seed(8)
        torch.ones(1, requires_grad=True).sum().backward()
        runtime.end_step(wait=True), runtime.wait(), metrics.counters()
        assert not runtime.is_started() and runtime.current_device() == runtime.step_count() == 0
        assert not {"torch.utils.cpp_extension", "torch._dynamo"} & set(sys.modules)

        os.environ["PJRT_LIBRARY_PATH"] = "/no/such/plugin.so"
        with pytest.raises(RuntimeError, match="/no/such/plugin.so"):
            torch.ones(1, device="xla")
        del os.environ["PJRT_LIBRARY_PATH"]
        os.environ["CPU_NUM_DEVICES"] = "2"

        first = torch.tensor([1.0, 2.0], device="xla", requires_grad=True)
        assert (runtime.platform(), runtime.device_count()) == ("cpu", 2)
        assert runtime.default_generator(1).initial_seed() == 8
        second = (first * 2).to("xla:1").square()
        assert second.device.index == torch.histogram(second.detach(), 2).hist.device.index == 1
        second.sum().backward()
        assert first.grad.tolist() == [8, 16]
        with pytest.raises(RuntimeError, match="xla:0 and xla:1"):
            first + second
        with torch.xla.device(1):
            assert torch.ones(1, device="xla").device.index == 1
        assert runtime.current_device() == 0
    """)


def test_forked_workers_live_beside_work_in_flight():
    run_program("""
        lazuli.attach()
        inherited = [products(8)]
        runtime.end_step()

        class Numbers(torch.utils.data.Dataset):
            def __len__(self):
                return 4

            def __getitem__(self, index):
                for use in (lambda: torch.ones(1, device="xla"), *(x.cpu for x in inherited)):
                    with pytest.raises(RuntimeError, match="fork"):
                        use()
                inherited.clear()
                return torch.tensor(float(index))

        total = torch.zeros((), device="xla")
        for batch in torch.utils.data.DataLoader(Numbers(), 2, num_workers=2, multiprocessing_context="fork"):
            total += batch.to("xla").sum()
        assert total.item() == 6 and inherited[0][0, 0].item() == 1
    """)


def test_ctrl_c_ends_a_wait_and_the_program_goes_on():
    run_program("""
        lazuli.attach()

        def is_interrupted(wait):
            "Presses Ctrl-C while the core waits, if it waits for long enough."
            def press(number, frame):
                if frame.f_code.co_name == "_check_signals":
                    signal.raise_signal(signal.SIGINT)

            signal.signal(signal.SIGINT, signal.default_int_handler)
            signal.signal(signal.SIGALRM, press)
            signal.setitimer(signal.ITIMER_REAL, 0.01, 0.01)
            try:
                wait()
                return False
            except KeyboardInterrupt:
                return True
            finally:
                signal.setitimer(signal.ITIMER_REAL, 0)

        def interrupt_compile(size):
            for length in (100, 200, 400, 800):
                x = products(length, size)
                if is_interrupted(runtime.end_step):
                    return x
            sys.exit("no compile was interrupted")

        if runtime.backend() == "xla":
            assert interrupt_compile(size=2).cpu().eq(1).all()

        for wait in (runtime.wait, lambda: x.cpu()):
            for size in (512, 1024, 2048, 4096):
                x = products(8, size)
                runtime.end_step()
                if is_interrupted(wait):
                    break
            else:
                sys.exit("no run was interrupted")
            assert x.cpu().eq(1).all()

        if runtime.backend() == "xla":
            interrupt_compile(size=4)  # And exit while it goes on.
    """)


def test_exit_with_work_in_flight_keeps_the_output_and_the_status():
    done = run_program(
        """
        lazuli.attach()
        busy = threading.Event()

        def keep_reading():
            while True:
                x = products(100, 4096)
                runtime.end_step()
                busy.set()
                x.cpu()

        threading.Thread(target=keep_reading, daemon=True).start()
        busy.wait()
        pending = products(1)
        print("last words", end="")
        sys.exit(3)
        """,
        exit_code=3,
    )
    assert done.stdout == "last words"
