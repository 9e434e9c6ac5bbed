"""Trained token rows beside a frozen table, and the compiled form of the loss."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode

import finetune.loss
from finetune.args import LoraArgs
from finetune.loss import CHUNK_LOGITS, summed_loss
from finetune.model.attention import Layout
from finetune.wrapped_model import load_model
from tests.build.test_speedups import Tensors
from tests.tiny_models import write_model

VOCABULARY, DIM = 4000, 32
TRAINED_IDS = [2, 9, 300]  # 2 is read and predicted, 9 is only read, and 300 is neither
TOKENS = torch.tensor([9, 5, 2, 7, 2, 0, 11, 3999, 2, 6])
TARGETS = torch.tensor([5, 2, 7, 2, 0, 11, 3999, 2, 6, 1])
COUNTS = torch.tensor([1.0, 2, 0, 1, 1, 3, 1, 1, 0, 1])


@pytest.fixture(scope="module", params=["tied", "untied"])
def folder(request, tmp_path_factory):
    tied = request.param == "tied"
    return write_model(
        tmp_path_factory.mktemp("model"), "llama", vocab_size=VOCABULARY, tie_word_embeddings=tied
    )


@pytest.fixture
def model(folder, monkeypatch):
    monkeypatch.setitem(CHUNK_LOGITS, "cpu", 3 * VOCABULARY)
    model = load_model(folder, LoraArgs(rank=2), False, torch.float32, token_ids=TRAINED_IDS)
    torch.manual_seed(0)
    for rows in trained_rows(model).values():
        torch.nn.init.normal_(rows, std=0.5)
    return model


def trained_rows(model):
    return {name: param for name, param in model.named_parameters() if name.endswith(".trained_rows")}


def loss_from_logits(model):
    return (F.cross_entropy(model(TOKENS), TARGETS, reduction="none") * COUNTS).sum()


def loss_in_chunks(model):
    return model(TOKENS, head=partial(summed_loss, targets=TARGETS, counts=COUNTS))


@pytest.mark.parametrize("loss_of", [loss_from_logits, loss_in_chunks])
def test_trained_rows_act_as_rows_of_a_dense_table(folder, model, loss_of):
    dense = load_model(folder, LoraArgs(enable=False), False, torch.float32)
    tables = [dense.get_parameter(name.replace("trained_rows", "weight")) for name in trained_rows(model)]
    frozen = [
        model.get_parameter(name.replace("trained_rows", "base.weight")) for name in trained_rows(model)
    ]
    on_disk = [table.detach().clone() for table in tables]
    with torch.no_grad():
        for table, rows in zip(tables, trained_rows(model).values(), strict=True):
            table[TRAINED_IDS] = rows

    got, wanted = loss_of(model), loss_from_logits(dense)
    torch.testing.assert_close(got, wanted)
    got_grads = torch.autograd.grad(got / 3, list(trained_rows(model).values()))
    wanted_grads = [grad[TRAINED_IDS] for grad in torch.autograd.grad(wanted / 3, tables)]
    torch.testing.assert_close(got_grads, wanted_grads, atol=1e-4, rtol=1e-4)
    assert all(map(torch.equal, frozen, on_disk))


@pytest.mark.parametrize("loss_of", [loss_from_logits, loss_in_chunks])
def test_trained_rows_make_nothing_as_large_as_the_table(model, loss_of):
    with Tensors() as seen:
        loss_of(model).backward()
    assert seen.largest < VOCABULARY * DIM * 4 / 2


class Operators(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = set()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.names.add(op.__name__.partition(".")[0])
        return op(*args, **kwargs or {})


def test_a_later_pass_with_trained_rows_needs_nothing_from_the_host(model):
    """Or a CUDA graph could not record it. The blocks are left out."""
    model.run_layers = lambda layers, x, layout, rows: x
    head = partial(summed_loss, targets=TARGETS, counts=COUNTS)
    model(TOKENS, layout=Layout(TOKENS, []), head=head).backward()
    with Operators() as seen:
        model(TOKENS, layout=Layout(TOKENS, []), head=head).backward()
    assert "mm" in seen.names
    assert not seen.names & {"lift_fresh", "_local_scalar_dense", "nonzero", "masked_select", "index"}


def test_one_compiled_graph_scores_any_number_of_rows(monkeypatch):
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=backend, fullgraph=True))
    monkeypatch.setattr("finetune.loss._compiled_score", finetune.loss._compiled_score.__wrapped__)
    monkeypatch.setitem(CHUNK_LOGITS, "cpu", 60 * 50)
    torch._dynamo.reset()
    torch.manual_seed(0)
    head = torch.randn(50, 8, requires_grad=True)
    for rows in (1, 50, 2, 61, 127):  # 61 leaves one row for the last chunk
        hidden = torch.randn(rows, 8, requires_grad=True)
        targets, counts = torch.randint(50, (rows,)), torch.randint(1, 4, (rows,)).float()
        wanted = (F.cross_entropy(hidden @ head.T, targets, reduction="none") * counts).sum()
        got = summed_loss(hidden, head, targets, counts, compiled=True)
        results = ([loss, *torch.autograd.grad(loss, [hidden, head])] for loss in (got, wanted))
        torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)
        with torch.no_grad():
            assert summed_loss(hidden.detach(), head, targets, counts, compiled=True) == got

    (graph,) = graphs
    inputs = [node.meta["example_value"] for node in graph.graph.find_nodes(op="placeholder")]
    (logits,) = [value for value in inputs if isinstance(value, torch.Tensor) and value.dim() == 2]
    assert type(logits.size(1)) is int
