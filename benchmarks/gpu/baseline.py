"""The architectures in plain PyTorch, on the originals' weights, and their replay as a CUDA graph."""

from collections import deque
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeAlias

import torch
from numpy.typing import NDArray
from torch._inductor import config as inductor_config
from torch.nn import functional

from benchmarks.gpu.bundle import Arrays

Tensor: TypeAlias = Any
Layer = Callable[..., Tensor]

HEADS = 12
NORM_EPSILON = 1e-12
TENSORS_PER_BLOCK = 16
_DTYPES = {"fp32": torch.float32, "tf32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}


def _frozen(weight: Tensor) -> Tensor:
    """Of the tensors that a function closes over, torch.compile takes only parameters for constants."""
    return torch.nn.Parameter(weight, requires_grad=False)


class Layers:
    """Makes layers from weights, which come in the order in which the ONNX graph uses them."""

    def __init__(self, weights: Iterable[NDArray[Any]], precision: str, device: str) -> None:
        self.dtype = _DTYPES[precision]
        self.left = deque(torch.from_numpy(each).to(device, self.dtype) for each in weights)

    def take(self) -> Tensor:
        return _frozen(self.left.popleft())

    def linear(self, *, from_gemm: bool = False) -> Layer:
        weight, bias = self.take() if from_gemm else _frozen(self.take().T.contiguous()), self.take()
        return lambda x: functional.linear(x, weight, bias)

    def norm(self) -> Layer:
        gain, shift = self.take(), self.take()
        return lambda x: functional.layer_norm(x, gain.shape, gain, shift, NORM_EPSILON)

    def convolution(self, stride: int = 1, *, padded: bool = True) -> Layer:
        """The exporter has folded batch normalisation into the weights."""
        weight, bias = _frozen(self.take().contiguous(memory_format=torch.channels_last)), self.take()
        padding = weight.shape[-1] // 2 if padded else 0
        return lambda x: functional.conv2d(x, weight, bias, stride, padding)

    def attention(self) -> Layer:
        *projections, output = (self.linear() for _ in range(4))

        def run(x: Tensor, mask: Tensor = None) -> Tensor:
            q, k, v = (project(x).unflatten(-1, (HEADS, -1)).transpose(1, 2) for project in projections)
            return output(functional.scaled_dot_product_attention(q, k, v, mask).transpose(1, 2).flatten(2))

        return run

    def feed_forward(self) -> Layer:
        up, down = self.linear(), self.linear()
        return lambda x: down(functional.gelu(up(x)))

    def image(self, pixel_values: Tensor) -> Tensor:
        return pixel_values.to(self.dtype, memory_format=torch.channels_last)


def _bert_encoder(layers: Layers) -> Layer:
    first_norm = layers.norm()
    blocks = [
        (layers.attention(), layers.norm(), layers.feed_forward(), layers.norm())
        for _ in range(len(layers.left) // TENSORS_PER_BLOCK)
    ]

    def run(x: Tensor, attention_mask: Tensor) -> Tensor:
        # Made additive here, or every layer would convert it again.
        mask = torch.zeros_like(attention_mask, dtype=x.dtype).masked_fill_(attention_mask == 0, -torch.inf)
        x = first_norm(x)
        for attention, attention_norm, feed_forward, last_norm in blocks:
            x = attention_norm(x + attention(x, mask[:, None, None, :]))
            x = last_norm(x + feed_forward(x))
        return x

    return run


def minilm(layers: Layers) -> Layer:
    words, types, positions, encoder = layers.take(), layers.take(), layers.take(), _bert_encoder(layers)

    def run(input_ids: Tensor, attention_mask: Tensor, token_type_ids: Tensor) -> Tensor:
        x = functional.embedding(input_ids, words) + functional.embedding(token_type_ids, types)
        return encoder(x + positions[: input_ids.shape[1]], attention_mask)

    return run


def bert(layers: Layers) -> Layer:
    encoder, classifier = minilm(layers), layers.linear()
    return lambda **inputs: classifier(encoder(**inputs))


def distilbert(layers: Layers) -> Layer:
    words, positions, encoder = layers.take(), layers.take(), _bert_encoder(layers)
    hidden, classifier = layers.linear(from_gemm=True), layers.linear(from_gemm=True)

    def run(input_ids: Tensor, attention_mask: Tensor) -> Tensor:
        x = encoder(functional.embedding(input_ids, words) + positions[: input_ids.shape[1]], attention_mask)
        return classifier(hidden(x[:, 0]).relu_())

    return run


def vit(layers: Layers) -> Layer:
    patches, token, positions = layers.convolution(16, padded=False), layers.take(), layers.take()
    blocks = [
        (layers.norm(), layers.attention(), layers.norm(), layers.feed_forward())
        for _ in range(len(layers.left) // TENSORS_PER_BLOCK)
    ]
    last_norm, classifier = layers.norm(), layers.linear(from_gemm=True)

    def run(pixel_values: Tensor) -> Tensor:
        x = patches(layers.image(pixel_values)).flatten(2).transpose(1, 2)
        x = torch.cat([token.expand(len(x), -1, -1), x], 1) + positions
        for first_norm, attention, second_norm, feed_forward in blocks:
            x = x + attention(first_norm(x))
            x = x + feed_forward(second_norm(x))
        return classifier(last_norm(x)[:, 0])

    return run


def resnet50(layers: Layers) -> Layer:
    def bottleneck(stride: int, *, projects: bool) -> Layer:
        narrow, middle, widen = layers.convolution(), layers.convolution(stride), layers.convolution()
        shortcut: Layer = layers.convolution(stride) if projects else lambda x: x
        return lambda x: widen(middle(narrow(x).relu_()).relu_()).add_(shortcut(x)).relu_()

    stem = layers.convolution(2)
    blocks = [
        bottleneck(2 if stage and not block else 1, projects=not block)
        for stage, depth in enumerate((3, 4, 6, 3))
        for block in range(depth)
    ]
    classifier = layers.linear(from_gemm=True)

    def run(pixel_values: Tensor) -> Tensor:
        x = functional.max_pool2d(stem(layers.image(pixel_values)).relu_(), 3, 2, 1)
        for block in blocks:
            x = block(x)
        return classifier(x.mean((2, 3)))

    return run


def network(name: str, weights: Iterable[NDArray[Any]], precision: str, device: str) -> Layer:
    """This also sets PyTorch's global switches, so use one network at a time."""
    if device == "cuda" and not torch.cuda.is_available():
        raise SystemExit("PyTorch sees no GPU. Install its CUDA build, or leave out the race with --pairs 0.")
    torch.backends.cudnn.benchmark = True
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = precision == "tf32"
    layers = Layers(weights, precision, device)
    run = {each.__name__: each for each in (minilm, bert, distilbert, vit, resnet50)}[name](layers)
    if layers.left:
        raise ValueError(f"The original {name} has {len(layers.left)} weights that this one does not use")
    return run


def compiled(network: Layer, backend: str | Layer = "inductor") -> Layer:
    """With frozen weights, if it is called without gradients. This drops what was compiled before."""
    torch.compiler.reset()
    inductor_config.freezing = True
    run: Layer = torch.compile(network, fullgraph=True, dynamic=False, backend=backend)
    return run


def _captured(work: Callable[[], object]) -> Any:
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.no_grad():
        with torch.cuda.stream(stream):
            for _ in range(
                3
            ):  # Inductor and cuDNN search for their kernels, which they cannot while captured.
                work()
        torch.cuda.synchronize()
        with torch.cuda.graph(graph, stream=stream):
            work()
    return graph


class Replay:
    """From host arrays to a fresh float32 host array. One graph holds the kernels and both transfers."""

    def __init__(self, network: Layer, example: Arrays, shape: Sequence[int]) -> None:
        """`shape` is the result's."""
        self.network = network  # The graph reads its weights, so they must stay allocated.
        self.pinned = {name: torch.from_numpy(array).pin_memory() for name, array in example.items()}
        self.result = torch.empty(shape, dtype=torch.float32, pin_memory=True)
        self.stream, self.graph = torch.cuda.current_stream(), _captured(self._work)

    def _work(self) -> None:
        inputs = {name: each.to("cuda", non_blocking=True) for name, each in self.pinned.items()}
        self.result.copy_(self.network(**inputs).float(), non_blocking=True)

    def __call__(self, feeds: Arrays) -> list[NDArray[Any]]:
        for name, array in feeds.items():
            self.pinned[name].copy_(torch.from_numpy(array))
        self.graph.replay()
        self.stream.synchronize()
        return [self.result.clone().numpy()]


class ResidentReplay:
    """As `rivals.Resident`: the graph holds only the kernels."""

    def __init__(self, network: Layer, feeds: Arrays) -> None:
        self.network = network
        self.inputs = {name: torch.from_numpy(array).to("cuda") for name, array in feeds.items()}
        self.stream, self.graph = torch.cuda.current_stream(), _captured(self._work)

    def _work(self) -> None:
        self.result = self.network(**self.inputs).float()

    def __call__(self) -> None:
        self.graph.replay()
        self.stream.synchronize()

    def outputs(self) -> list[NDArray[Any]]:
        self()
        return [self.result.cpu().numpy()]
