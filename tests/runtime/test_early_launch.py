"""Work that the executor starts before its step ends."""

import pytest
import torch
import torch.nn.functional as F
from support.harness import count_compiles, randn

import torch_xla
import torch_xla.debug.metrics as met
from lazuli import runtime

pytestmark = pytest.mark.backends("executor")

WIDTH, LAYERS = 256, 160


@pytest.fixture(autouse=True)
def _start_afresh():
    torch_xla.sync(wait=True)
    torch._dynamo.reset()


def launches_of(function, *arguments):
    before = met.counter_value("EarlyLaunch") or 0
    result = function(*arguments)
    return (met.counter_value("EarlyLaunch") or 0) - before, result


class Decoder:
    """Many operators on one token, with a run-time check at the start and a write after it."""

    def __init__(self, device):
        torch.manual_seed(0)
        self.table, self.weight = randn(8, WIDTH).to(device), (randn(WIDTH, WIDTH) / WIDTH**0.5).to(device)
        self.count = torch.zeros(1).to(device)

    def record(self, token, repeats=1):
        x = F.embedding(torch.tensor([token] * repeats).to(self.table.device), self.table)
        self.count += 1
        for _ in range(LAYERS):
            x = torch.tanh(F.linear(x, self.weight) + 1)
        return x

    def read(self, *arguments):
        return self.record(*arguments).cpu()

    def warm_up(self):
        for _ in range(2):
            self.read(0)
        return self


def test_a_loop_that_reads_is_launched_in_parts_with_the_same_bits():
    decoder = Decoder("xla").warm_up()
    whole = launches_of(torch_xla.compile(decoder.read), 3)
    before = runtime.step_count()
    parts = launches_of(decoder.read, 3)
    assert (whole[0], parts[0], runtime.step_count() - before) == (0, 3, 1)
    assert torch.equal(parts[1], whole[1])
    torch.testing.assert_close(parts[1], Decoder("cpu").read(3))
    with count_compiles() as compiles:
        decoder.read(3, 2)
    assert compiles.count == 4  # The check, the first part, those in the middle, and the last.


def test_a_bad_index_still_raises_at_the_read_and_undoes_later_writes():
    decoder = Decoder("xla").warm_up()
    launches, result = launches_of(decoder.record, 8)
    with pytest.raises(IndexError, match="embedding"):
        result.cpu()
    assert (launches, decoder.count.item()) == (0, 2)
    assert launches_of(decoder.read, 7)[0] == 3 and decoder.count.item() == 3


def test_a_loop_with_markers_or_with_much_work_stays_whole():
    decoder = Decoder("xla").warm_up()
    assert launches_of(decoder.read, 0, 512)[0] == 0
    for _ in range(2):
        launches = launches_of(decoder.record, 0)[0]
        torch_xla.sync()
    assert launches == 0


def test_a_widened_weight_that_is_still_alive_is_not_made_a_result():
    narrow, start = (randn(WIDTH, WIDTH) / WIDTH**0.5).half().to("xla"), randn(1, WIDTH).to("xla")

    def token(keeps):
        x = start
        for _ in range(LAYERS):
            weight = narrow.float()
            x = x @ weight
            if not keeps:
                del weight
            x = x.tanh()
        return x.cpu()

    assert [[launches_of(token, keeps)[0] for _ in range(2)][1] > 0 for keeps in (False, True)] == [
        True,
        False,
    ]


# ---- torch.compile ----


def attend(cache, place, x):
    for _ in range(16):
        x = F.gelu(F.normalize(x) * 3).softmax(-1)
    cache.index_copy_(0, place, x)
    return cache.sum(0)


def test_a_large_compiled_graph_is_prepared_once_whatever_surrounds_it():
    compiled, caches = torch.compile(attend), [torch.ones(6, 4), torch.ones(6, 4).to("xla")]
    x, history = randn(1, 4), torch.zeros(0).to("xla")
    for place in range(6):
        arguments = torch.tensor([place]), x * place
        moved = [argument.to("xla") for argument in arguments]
        with count_compiles() as compiles:
            history = torch.cat([history, compiled(caches[1], *moved)])
        assert compiles.count == (place == 0)
        torch.testing.assert_close(history.cpu()[-4:], attend(caches[0], *arguments))
    with pytest.raises(IndexError, match="index_copy"):
        compiled(caches[1], torch.tensor([6]).to("xla"), moved[1]).cpu()
    torch.testing.assert_close(caches[1].cpu(), caches[0])
    after_a_layer = moved[1] @ torch.eye(4).to("xla")
    assert launches_of(compiled, caches[1], moved[0], after_a_layer)[0] == 0


def test_a_compiled_graph_scatters_once_into_its_input():
    compiled = torch.compile(lambda cache, place, x: cache.index_copy_(0, place, x).sum(0))
    cache = randn(6, 4).to("xla")
    total = compiled(cache, torch.tensor([1]).to("xla"), randn(1, 4).to("xla"))
    assert runtime.stablehlo([cache, total]).count('"stablehlo.scatter"') == 1


# ---- generate ----


class Streamer(list):
    def put(self, tokens):
        assert tokens.is_cpu
        self.append(tokens.flatten().tolist())

    def end(self):
        self.append(None)


@pytest.mark.parametrize("stops_after", [1, 2, None])
def test_generate_with_a_static_cache_stops_and_streams_as_on_the_cpu(stops_after):
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    model = transformers.LlamaForCausalLM(
        transformers.LlamaConfig(vocab_size=64, initializer_range=1.0, **sizes)
    )

    def generate(device, last):
        streamer, prompt = Streamer(), torch.tensor([[5, 6, 7]]).to(device)
        options = {"max_new_tokens": 6, "eos_token_id": last, "pad_token_id": 0, "streamer": streamer}
        out = model.to(device).generate(
            prompt, cache_implementation="static", return_dict_in_generate=True, **options
        )
        return out.sequences[0].tolist(), streamer, int(out.cache.get_seq_length())

    if not hasattr(transformers.generation.utils, "DeferredStopCheck"):
        pytest.skip("this transformers stops at once")
    last = generate("cpu", None)[0][2 + stops_after] if stops_after else None
    expected, markers = generate("cpu", last), met.counter_value("MarkStep") or 0
    assert generate("xla", last) == expected and len(expected[0]) == 3 + (stops_after or 6)
    assert met.counter_value("MarkStep") > markers
