"""More whole jobs whose shapes keep changing. Run them with `jobs.py --jobs jobs_other.py`."""

import torch


def detect(device, dtype):
    """4 SGD steps of a Faster R-CNN on two pictures each, of their own sizes. Always float32."""
    from torchvision.models.detection import fasterrcnn_resnet50_fpn

    model = fasterrcnn_resnet50_fpn(
        weights=None, weights_backbone=None, num_classes=5, min_size=256, max_size=384
    ).to(device)
    optimizer = torch.optim.SGD(model.parameters(), 1e-7, momentum=0.9)
    # Each device samples other boxes, so their losses differ. The features agree, as the steps are small.
    norms = []
    model.backbone.register_forward_hook(lambda _, __, maps: norms.append(maps["pool"].detach().norm()))

    def sample(rng):
        height, width = torch.randint(200, 400, (2,), generator=rng).tolist()
        count = int(torch.randint(1, 8, (), generator=rng))
        corners, sizes = torch.rand(2, count, 2, generator=rng) * torch.tensor([width, height]) / 2.2
        target = {
            "boxes": torch.cat([corners, corners + sizes + 8], 1).to(device),
            "labels": torch.randint(1, 5, (count,), generator=rng).to(device),
        }
        return torch.rand(3, height, width, generator=rng).to(device), target

    def run(rng, turn):
        figures = []
        for _ in range(4):
            pictures, targets = zip(sample(rng), sample(rng), strict=True)
            loss = sum(model(list(pictures), list(targets)).values())
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            figures += [float(0 < loss.item() < 10), norms.pop().item()]
        return figures

    return run


JOBS = {"detect": detect}
