"""What programs can name in Rapt. `python surface.py PROGRAM` prints it, to record a release."""

import enum
import importlib
import inspect
import json
import re
import subprocess
import sys

import torch

import rapt

FACADES = ("fa2", "fa3", "fa4", "padding", "rotary")
MODULES = ("rapt", "rapt.torch", "rapt.distributed", "rapt.transformers", "rapt.compat")
OPERATORS = ("attention", "attention_append", "attention_backward", "merge")
COMMANDS = ("check", "bench", "tune", "compile")


def parameters_of(function):
    """Each is "name", "name=default", "*name" or "**name", and a bare "*" starts the keywords."""
    signature = inspect.signature(function)
    bare = [p.replace(annotation=p.empty) for p in signature.parameters.values()]
    words = [re.sub(" at 0x[0-9a-f]+", "", str(parameter)) for parameter in bare]
    kinds = [parameter.kind.name for parameter in bare]
    if "KEYWORD_ONLY" in kinds and "VAR_POSITIONAL" not in kinds:
        words.insert(kinds.index("KEYWORD_ONLY"), "*")
    return words


def describe(value):
    if isinstance(value, enum.EnumMeta):
        return {"members": [f"{member.name}={member.value}" for member in value]}
    if isinstance(value, type) and issubclass(value, BaseException):
        return {"members": [base.__name__ for base in value.__mro__]}
    if isinstance(value, type) and issubclass(value, tuple):
        return {"fields": list(value._fields)}
    return {"parameters": parameters_of(value)} if callable(value) else {}


def python_names():
    names = {}
    for name in (*MODULES, *(f"rapt.compat.{facade}" for facade in FACADES)):
        module = importlib.import_module(name)
        names |= {f"{name}.{item}": describe(getattr(module, item)) for item in module.__all__}
    return names


def operator_schemas():
    importlib.import_module("rapt.torch")
    return {name: str(getattr(torch.ops.rapt, name).default._schema) for name in OPERATORS}


def is_option(name):
    """None leaves any option off, and an unknown name is refused whatever its value."""
    q = torch.zeros(1, 1, 1, 1)
    try:
        rapt.plan_forward(q, q, q, **{name: None})
    except (TypeError, ValueError):
        return False
    return True


def options():
    words = re.findall(r"\w+", rapt.attention.__doc__)
    candidates = {prefix + word for word in words for prefix in ("", "q_", "k_")}
    candidates -= {*inspect.signature(rapt.forward).parameters}
    return sorted(name for name in candidates if is_option(name))


def help_of(*command):
    return subprocess.run([*command, "--help"], capture_output=True, text=True, check=True).stdout


def flags(program):
    """Each flag, and whether it takes a value; and the keys of a case."""
    helps = {f"rapt {command}": help_of(program, command) for command in COMMANDS}
    helps["python -m rapt.bench"] = help_of(sys.executable, "-m", "rapt.bench")
    found = {
        command: re.findall(r"^  (?:-\w, )?(--[\w-]+(?: [A-Z]{1,})?)(?: |$)", text, re.M)
        for command, text in helps.items()
    }
    found = {key: [re.sub(" .*", " VALUE", flag) for flag in found[key]] for key in found}
    keys = helps["rapt check"].partition("Keys of a case")[2]
    return found | {"keys": re.findall(r"^  (\w+)", keys, re.M)}


if __name__ == "__main__":
    surface = {"names": python_names(), "operators": operator_schemas(), "options": options()}
    text = json.dumps(surface | {"flags": flags(sys.argv[1])}, indent=1)
    print(re.sub(r"\[\s[^][]*\]", lambda found: " ".join(found[0].split()), text))
