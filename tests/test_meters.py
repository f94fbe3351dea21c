import pickle

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode

from utils import meters
from utils.meters import AverageMeter, MetricLogger, ProgressMeter, SmoothedValue, accuracy
from utils.training.distributed import get_rank, is_dist_avail_and_initialized, is_main_process


def test_average_meter_line_and_tensors():
    meter = AverageMeter("loss")
    meter.update(torch.tensor([1.0]))
    meter.update(torch.tensor(2.0, requires_grad=True) * 1, n=3)
    assert str(meter) == "loss 2.000000 (1.750000)"
    assert (meter.val, meter.avg, meter.sum, meter.count) == (2, 1.75, 7, 4)
    assert not meter._total.requires_grad
    meter.reset()
    meter.update(5, n=0)
    assert (meter.avg, meter.count) == (0, 0)


@pytest.mark.parametrize("kind", [lambda: AverageMeter("x"), lambda: SmoothedValue(1000)])
def test_low_precision_values_are_summed_exactly(kind):
    meter = kind()
    for _ in range(1000):
        meter.update(torch.ones((), dtype=torch.bfloat16))
    assert meter.avg == 1


def test_smoothed_value():
    meter = SmoothedValue(window_size=4)
    assert (str(meter), meter.max, meter.value, meter.avg) == ("0.0000 (0.0000)", 0, 0, 0)
    for value, n in ((10, 1), (1, 1), (2, 1), (3, 1), (4, 5)):
        meter.update(value, n)
    meter.synchronize_between_processes()
    meter.synchronize_between_processes()
    assert (meter.median, meter.avg, meter.max, meter.value) == (2.5, 26 / 8, 4, 4)
    assert (meter.count, str(meter)) == (9, "2.5000 (4.0000)")


def test_a_tensor_changed_later_does_not_change_the_meter():
    meter, value = SmoothedValue(), torch.tensor(1.0, dtype=torch.float64)
    meter.update(value)
    value += 1
    assert meter.global_avg == meter.value == 1


def test_progress_meter(capsys):
    ProgressMeter(100, [AverageMeter("a", ":.1f")], "Epoch: [3]").display(7)
    ProgressMeter(None, []).display(7)
    assert capsys.readouterr().out == "Epoch: [3][  7/100]\ta 0.0 (0.0)\n[7/?]\n"


def test_metric_logger_weights_numpy_and_pickling():
    logger = MetricLogger(delimiter=" | ")
    logger.add_meter("lr", SmoothedValue(1, "{value:.1f}"))
    logger.update(n=3, loss=np.float32(1), lr=0.5)
    logger.update(loss=np.array([5, 5]))
    logger = pickle.loads(pickle.dumps(logger))
    assert logger.loss.global_avg == 13 / 5
    assert str(logger) == "lr: 0.5 | loss: 3.0000 (2.6000)"
    assert not hasattr(logger, "missing")


@pytest.mark.parametrize("items", [[], iter([1, 2]), [1, 2]])
def test_log_every_takes_any_iterable_and_header(capsys, items):
    seen = list(MetricLogger().log_every(items, 1, "{epoch}"))
    lines = capsys.readouterr().out.splitlines()
    assert len(lines) == len(seen) + 1 and lines[-1].startswith("{epoch} Total time")
    assert all("time: " in line and "data: " in line for line in lines[:-1])


def test_eta_counts_the_steps_left(capsys, monkeypatch):
    clock = [0.0]
    monkeypatch.setattr(meters.time, "perf_counter", lambda: clock[0])
    for _ in MetricLogger().log_every(range(3), 1):
        clock[0] += 10
    etas = [line.split("\t")[1] for line in capsys.readouterr().out.splitlines()[:3]]
    assert etas == ["eta: 0:00:20", "eta: 0:00:10", "eta: 0:00:00"]


def test_updates_read_nothing_from_the_device():
    class Reads(TorchDispatchMode):
        count = 0

        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            self.count += "_local_scalar_dense" in str(func)
            return func(*args, **(kwargs or {}))

    logger, meter = MetricLogger(), AverageMeter("x")
    with Reads() as reads:
        for _ in range(50):
            logger.update(loss=torch.ones(4), acc=accuracy(torch.eye(3), torch.arange(3))[0])
            meter.update(torch.ones(()), 2)
        assert reads.count == 0
        assert logger.acc.global_avg == 100
        assert reads.count > 0


@settings(derandomize=True, max_examples=40, deadline=None, database=None)
@given(st.lists(st.integers(-99, 99), min_size=1), st.integers(1, 9))
def test_every_item_counts_once_whatever_the_batch_size(values, size):
    logger = MetricLogger()
    for batch in torch.tensor(values).split(size):
        logger.update(x=batch)
    assert logger.averages() == {"x": sum(values) / len(values)}


def test_accuracy():
    scores = torch.tensor([[3.0, 2, 1], [3, 2, 1], [3, 2, 1], [1, float("nan"), 0]])
    labels = torch.tensor([0, 1, 2, 1])
    for target in (labels, labels[:, None], torch.eye(3)[labels] * 0.8 + 0.05):
        assert [float(a) for a in accuracy(scores, target, (1, 2, 5))] == [25, 50, 75]
    assert float(accuracy(scores[:0], labels[:0])[0]) == 0
    for output, target in (
        (scores, labels[:1]),
        (scores[None], labels),
        (scores, labels[None]),
        (scores[:, :1], labels[:, None].float()),
    ):
        with pytest.raises(ValueError, match="expected scores"):
            accuracy(output, target)


def test_rank_is_known_before_the_group_exists(monkeypatch):
    assert is_main_process()
    monkeypatch.setenv("RANK", "1")
    assert (get_rank(), is_main_process(), is_dist_avail_and_initialized()) == (1, False, False)
