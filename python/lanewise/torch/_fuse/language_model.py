"""A Transformers model with a head and a `loss_function`.

Its own forward still runs, on a shallow copy of the model whose head gives `Logits` and whose loss
is ours. So every argument keeps its meaning, and a step of the model's own is never dropped.
"""

from __future__ import annotations

import dis
import inspect
import itertools
from types import CodeType
from typing import Any

import torch
from torch import nn

from lanewise.torch._fuse import children, guards, patch, stand_ins
from lanewise.torch._fuse.logits import HeadCall, Logits
from lanewise.torch._fuse.loss import Head, Loss, is_supported
from lanewise.torch._fuse.recording import Unrecognized, isolated


def is_language_model(module: Any) -> bool:
    return (
        hasattr(type(module), "loss_function")
        and "labels" in inspect.signature(type(module).forward).parameters
        and module.get_output_embeddings() is not None
    )


def _is_bare(head: Any) -> bool:
    """Whether nothing but the model would see the logits."""
    if not children.has_pytorchs_linear_forward(type(head)) or patch.has_foreign_forward(head):
        return False
    hooks = [hook for table in stand_ins.hook_tables(head) for hook in table.values()]
    return all(getattr(hook, "__module__", "").startswith(_FSDP2) for hook in hooks)


_FSDP2 = "torch.distributed.fsdp._fully_shard"


class _View:
    """A model with some attributes replaced, for torch.compile, which cannot always copy one."""

    def __init__(self, model: Any, replaced: dict[str, Any]) -> None:
        object.__setattr__(self, "_viewed", (model, replaced))

    def __getattr__(self, name: str) -> Any:
        if name == "_viewed":  # the compiler asks before __init__ has run
            raise AttributeError(name)
        model, replaced = self._viewed
        return replaced[name] if name in replaced else getattr(model, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._viewed[0], name, value)


def _asks_for_its_class(forward: CodeType) -> bool:
    """A view is no instance of the model's class."""
    own = forward.co_varnames[0]
    return bool({"super", "__class__"} & set(forward.co_names)) or any(
        # One instruction may load two names.
        asker.argval in ("isinstance", "type") and own in subject.argrepr.split(", ")
        for asker, subject in itertools.pairwise(dis.get_instructions(forward))
    )


class _PutOff:
    """Stands for the head during one forward."""

    def __init__(self, head: Any) -> None:
        self._head = head

    def __getattr__(self, name: str) -> Any:
        return getattr(self._head, name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if len(args) == 1 and not kwargs and is_supported(args[0]):
            return Logits(HeadCall(self._head, args[0]))
        return self._head(*args, **kwargs)


def _without_logits(output: Any) -> Any:
    if isinstance(output, tuple):  # the loss and the logits lead it
        return (output[0], None, *output[2:])
    return type(output)(**{name: value for name, value in output.items() if name != "logits"})


class LanguageModel(patch.Patch):
    is_compiled = True

    def __init__(self, model: Any, keep_logits: bool) -> None:
        self._loss = Loss(model.loss_function)
        self._labels_place = list(inspect.signature(model.forward).parameters).index("labels")
        self._takes_a_view = not _asks_for_its_class(inspect.unwrap(type(model).forward).__code__)
        #: The head's name among the children, if training need not compute logits.
        self.head: str | None = None
        #: Or else why it must.
        self.why_logits = "keep_logits is set"
        if not keep_logits:
            try:
                self.head = _try_without_logits(model)
            except Unrecognized as error:
                self.why_logits = str(error)
        if self.head is None and not _names_loss_function(type(model)):
            raise Unrecognized("it computes its loss without its loss_function")

    def __call__(self, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        place = self._labels_place
        if (
            (args[place] if len(args) > place else kwargs.get("labels")) is None
            or module.loss_function is not self._loss.function
            or (not torch.compiler.is_compiling() and guards.is_transformed())
        ):
            return type(module).forward(module, *args, **kwargs)
        drops_logits = self.head is not None and module.training
        replaced: dict[Any, Any] = {"_loss_function": self._loss}
        if drops_logits and _is_bare(head := module._modules[self.head]):
            if patch.patch_of(head) is None:  # it is new, as after resize_token_embeddings
                patch.apply(head, Head())
            replaced[self.head] = _PutOff(head)
        if torch.compiler.is_compiling() and self._takes_a_view:
            view = _View(module, replaced | {"loss_function": self._loss})
            output = type(module).forward(view, *args, **kwargs)
        else:
            output = _forward_of_a_copy(module, replaced, args, kwargs)
        return _without_logits(output) if drops_logits else output


def _forward_of_a_copy(model: Any, replaced: dict[str, Any], args: Any, kwargs: Any) -> Any:
    twin = stand_ins.shallow_copy(model)
    twin.__dict__.update(replaced)
    before = dict(twin.__dict__)
    output = type(model).forward(twin, *args, **kwargs)
    for name, value in twin.__dict__.items():  # what the forward has set
        if name not in before or before[name] is not value:
            model.__dict__[name] = value
    return output


def _names_loss_function(cls: Any) -> bool:
    forwards = [inspect.unwrap(each.forward) for each in cls.__mro__ if "forward" in vars(each)]
    return any("loss_function" in each.__code__.co_names for each in forwards)


class _Outputs:
    """Of a stand-in for the model's body: hidden states, and nothing optional."""

    def __init__(self, hidden: torch.Tensor) -> None:
        self.last_hidden_state = hidden

    def __getitem__(self, index: int | slice) -> Any:
        return (self.last_hidden_state,)[index]

    def __getattr__(self, name: str) -> None:
        return None


class _Part:
    """Stands in for a child of the model, or for a child of that."""

    def __init__(self, child: nn.Module, hidden: torch.Tensor) -> None:
        self._child, self._hidden = child, hidden

    def __getattr__(self, name: str) -> Any:
        value = getattr(self._child, name)
        if inspect.ismethod(value):
            raise Unrecognized(f"its forward calls {name}, which has no stand-in")
        return _Part(value, self._hidden) if isinstance(value, nn.Module) else value

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        is_body = any(isinstance(each, nn.ModuleList) for each in self._child.modules())
        return _Outputs(self._hidden) if is_body else args[0]


class _NoLogits(_Part):
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        raise Unrecognized("the model does something of its own with them")


def _try_without_logits(model: Any) -> str:
    """The head's name, if the forward only takes the loss of the logits and returns them."""
    head = model.get_output_embeddings()
    name: str | None = next((name for name, child in model._modules.items() if child is head), None)
    if name is None or not _is_bare(head):
        raise Unrecognized("the head is hooked, or is more than a linear layer")
    taken = []

    def loss_function(logits: Any = None, *args: Any, **kwargs: Any) -> torch.Tensor:
        taken.append(logits)
        return torch.ones((), device="cpu")

    with isolated(), torch.random.fork_rng(devices=[]):
        hidden = stand_ins.tensor("hidden", (2, 3, head.in_features))
        twin = stand_ins.trial_copy(model)
        twin._modules.update({k: _Part(v, hidden) for k, v in model.named_children()})
        twin._modules[name] = _PutOff(_NoLogits(head, hidden))
        vars(twin).update(_loss_function=loss_function, training=True)
        before = stand_ins.fingerprint(twin)
        tokens = torch.ones(2, 3, dtype=torch.int64, device="cpu")
        output = twin.forward(input_ids=tokens, labels=tokens, return_dict=True)
        holders = [key for key, value in output.items() if isinstance(value, Logits)]
        if len(taken) != 1 or not isinstance(taken[0], Logits):
            raise Unrecognized("they do not go straight from the head to the loss")
        if holders != ["logits"] or list(output)[1] != "logits":
            raise Unrecognized("the model returns them in a way of its own")
        if before != stand_ins.fingerprint(twin):
            raise Unrecognized("the model may keep them in an attribute")
    return name
