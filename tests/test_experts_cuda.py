"""Dispatch and combine with CUDA graphs, streams and the caching allocator."""

import pytest
import torch
from experts import Layer
from ranks import on_ranks

SLEEP_CYCLES = 100_000_000


@on_ranks(gpu=[1, 2, 4])
@pytest.mark.parametrize("mode", ["whole", "async_finish", "return_recv_hook", "zero_copy"])
def test_graph_replays_on_new_inputs(me, mode):
    static = Layer(me, tokens=10)
    buffer = static.buffer()
    options = {mode: True} if mode in ("async_finish", "return_recv_hook") else {}

    def finished(*results):
        *outputs, event, hook = results
        (hook or event.current_stream_wait)()
        return outputs

    def step():
        quantised = finished(*static.dispatch(buffer, use_fp8=True, **options))
        rows, _, handle = finished(*static.dispatch(buffer, **options))
        results = static.apply_experts(rows)
        if mode == "zero_copy":
            results = buffer.get_next_combine_buffer(handle).copy_(results)
        (sums,) = finished(*static.combine(buffer, results, handle, zero_copy=mode == "zero_copy", **options))
        return quantised, sums

    step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        quantised, sums = step()
    for seed in range(1, 6):
        layer = Layer(me, seed, tokens=10)
        static.x.copy_(layer.x)
        static.ids.copy_(layer.ids)
        static.weights.copy_(layer.weights)
        graph.replay()
        layer.check_dispatch(*quantised)
        layer.check_combine(sums)
        if seed == 3:
            layer.run(buffer)


@on_ranks(gpu=[2])
@pytest.mark.parametrize("wait", ["here", "on another stream", "never"])
def test_async_inputs_are_safe_from_the_allocator(me, wait):
    layer = Layer(me, tokens=10)
    buffer = layer.buffer()
    layer.run(buffer)
    rows, _, handle, _, _ = layer.dispatch(buffer)
    if me.rank == 1:
        # Rank 0's combine waits meanwhile, and reads its weights afterwards.
        torch.cuda._sleep(SLEEP_CYCLES)
    sums, event, _ = layer.combine(
        buffer, layer.apply_experts(rows), handle, topk_weights=layer.weights.clone(), async_finish=True
    )
    stream = torch.cuda.Stream() if wait == "on another stream" else torch.cuda.current_stream()
    with torch.cuda.stream(stream):
        if wait != "never":
            event.current_stream_wait()
    del event
    junk = [torch.full_like(layer.weights, torch.nan) for _ in range(8)]
    with torch.cuda.stream(stream):
        layer.check_combine(sums)
    assert all(tensor.isnan().all() for tensor in junk)


@on_ranks(gpu=[2])
@pytest.mark.parametrize("with_hook", [False, True])
def test_another_stream_finishes_the_call(me, with_hook):
    layer = Layer(me, 7)
    buffer = layer.buffer()
    Layer(me).run(buffer)
    torch.cuda._sleep(SLEEP_CYCLES)
    rows, counts, handle, event, hook = layer.dispatch(buffer, return_recv_hook=with_hook)
    with torch.cuda.stream(torch.cuda.Stream()):
        (hook or event.current_stream_wait)()
        layer.check_dispatch(rows, counts, handle)


def captured_dispatch(layer, buffer):
    layer.run(buffer)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        *received, _, hook = layer.dispatch(buffer, return_recv_hook=True)
        hook()
    return graph, received


@on_ranks(gpu=[1, 2])
def test_a_replay_between_a_send_and_its_hook(me):
    static, eager = Layer(me), Layer(me, 1)
    buffer = static.buffer()
    graph, replayed = captured_dispatch(static, buffer)
    for _ in range(2):
        *received, _, hook = eager.dispatch(buffer, return_recv_hook=True)
        graph.replay()
        hook()
        eager.check_dispatch(*received)
        static.check_dispatch(*replayed)


@on_ranks(gpu=[1])
def test_two_replays_between_a_send_and_its_hook_are_an_error(me):
    layer = Layer(me)
    buffer = layer.buffer()
    graph, _ = captured_dispatch(layer, buffer)
    _, counts, _, event, hook = layer.dispatch(buffer, return_recv_hook=True)
    graph.replay()
    graph.replay()
    with pytest.raises(ValueError, match="overwritten before it was received"):
        hook()
        torch.cuda.synchronize()
        event.current_stream_wait()
    assert not counts.any()
    layer.run(buffer)
