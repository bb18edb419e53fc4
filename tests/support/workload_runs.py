"""Compares the steps of a benchmark workload with the CPU's.

Two float32 runs drift apart within a few steps, because ReLU and Adam turn rounding into jumps. So the xla
run goes its own way, and two CPU runs follow it: they take its parameters and buffers before each step, and
its gradients, once they have recorded their own, before each update. The one in float64 says what each
stage should give, and the one in float32 how far rounding alone takes it from there.
"""

import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_pre_hook
from workloads import WORKLOADS

import torch_xla

# A tensor's distance from float64's may be this many times the CPU's own, plus a share of its norm.
ROUNDING_MARGIN = 4
SLACK = 1e-5
# Where rounding tips a ReLU or a maximum the other way, no forward value moves but every gradient below does:
# by up to 0.6% in the CPU's own resnet18. Which ones tip is luck, so the CPU's distance is no guide there.
KINKED_GRADIENT_SLACK = {"mnist": 0.02, "resnet18": 0.03, "dcgan": 0.02}


class Run:
    """A workload on one device and in one precision."""

    def __init__(self, name, device, dtype=torch.float32):
        self.models, self.outputs = nn.ModuleList(), []

        def put(thing):
            if isinstance(thing, nn.Module):
                self.models.append(thing)
            elif not thing.is_floating_point():
                return thing.to(device)
            return thing.to(device, dtype)

        def wrap(model):
            model.register_forward_hook(lambda _model, _inputs, output: self.outputs.append(output.detach()))
            return model

        torch.manual_seed(0)
        self.run_step = WORKLOADS[name](put, wrap)

    def step(self):
        self.outputs.clear()
        loss = self.run_step()
        torch_xla.sync()
        return loss

    def observe_step(self, followed=None):
        """What one step gives, as {(kind, name): float64 tensor}. Updates use the gradients in `followed`."""
        names = {parameter: name for name, parameter in self.models.named_parameters()}
        before, seen = {parameter: on_host(parameter) for parameter in names}, {}

        def before_update(optimizer, _args, _kwargs):
            for parameter in optimizer.param_groups[0]["params"]:
                seen["gradient", names[parameter]] = parameter.grad.clone()
                if followed:
                    parameter.grad.copy_(followed["gradient", names[parameter]])

        with register_optimizer_step_pre_hook(before_update):
            seen["loss", ""] = self.step()
        seen |= {("output", index): output for index, output in enumerate(self.outputs)}
        seen |= {("buffer", name): buffer for name, buffer in self.models.named_buffers()}
        # A step changes a parameter so little that a wrong one would still be close: compare the change.
        seen |= {
            ("update", name): on_host(parameter) - before[parameter] for parameter, name in names.items()
        }
        return {key: on_host(tensor) for key, tensor in seen.items()}


def on_host(tensor):
    return tensor.detach().cpu().to(torch.float64, copy=True)


def mismatches(name, subject, steps):
    """What `subject` gets wrong, as {(step, kind, name): explanation}."""
    single, double, found = Run(name, "cpu"), Run(name, "cpu", torch.float64), {}
    for step in range(steps):
        state = {key: tensor.cpu() for key, tensor in subject.models.state_dict().items()}
        single.models.load_state_dict(state)
        double.models.load_state_dict(state)
        actual = subject.observe_step()
        rounded, exact = single.observe_step(actual), double.observe_step(actual)
        assert actual.keys() == exact.keys()
        for key, wanted in exact.items():
            allowed = ROUNDING_MARGIN * (rounded[key] - wanted).norm() + SLACK * wanted.norm()
            if key[0] == "gradient":
                allowed = max(allowed, KINKED_GRADIENT_SLACK.get(name, 0) * wanted.norm())
            error = (actual[key] - wanted).norm()
            if not error <= allowed:
                found[step, *key] = (
                    f"off by {error:.3g}, more than {allowed:.3g}, in a norm of {wanted.norm():.3g}"
                )
    return found
