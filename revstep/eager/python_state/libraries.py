"""What is known of the libraries whose code a snapshot does not read."""

import functools
import sys
import types


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


# These libraries keep no state that decides a result, outside the objects that they are given.
# So their code is not read. Printing, logging and warning count as output, not as state.
_TRUSTED = _words(
    """torch numpy scipy revstep builtins abc bisect cmath collections contextlib copy dataclasses
    enum fractions functools heapq importlib itertools json logging math numbers operator pprint re
    reprlib statistics string struct textwrap types typing warnings"""
)

# But these of their functions read files or run source text, as those of importlib do. The last
# hand out a tensor's memory where no function mode sees it.
_IMPURE = _words(
    """open input eval exec __import__ breakpoint load loadtxt genfromtxt fromfile from_file memmap
    loadmat to_dlpack _to_dlpack"""
)

# Called with no argument, these draw a seed from the system.
_SEEDED = _words("default_rng Random RandomState SeedSequence PCG64 MT19937 Philox SFC64")

# Functions of other libraries, written in C, whose results do not change between calls.
_PURE = {
    "posix": _words("fspath getpid cpu_count _path_normpath _path_splitroot_ex"),
    "io": _words("text_encoding"),
    "_io": _words("text_encoding"),
    "sys": _words("intern exc_info getrecursionlimit getsizeof"),
    "time": _words("sleep"),
    "_thread": _words("get_ident"),
}

# These only print or read, though their code takes a lock or names `__globals__`.
_HARMLESS = frozenset({("tqdm.std", "tqdm.write"), ("inspect", "signature")})

# These reach attributes that no bytecode names.
_REFLECTIVE = _words(
    """getattr setattr delattr hasattr vars attrgetter methodcaller asdict astuple replace copy
    deepcopy"""
)


@functools.cache
def is_trusted(module: object) -> bool:
    """Whether the module of this name is part of a trusted library."""
    package = str(module).partition(".")[0]
    if package in sys.stdlib_module_names:
        package = package.lstrip("_")  # its part that is written in C
    return package in _TRUSTED


def is_sharded_tensor(cls: type) -> bool:
    """Whether it is DTensor, whose slots hold only its memory and where that lies."""
    return cls is getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", None)


def is_trusted_class(cls: type) -> bool:
    """Whether a trusted library defines `cls`."""
    if cls.__module__ in ("types", "abc"):  # a class made at run time can land in these
        return vars(sys.modules[cls.__module__]).get(cls.__name__) is cls
    return is_trusted(cls.__module__)


def is_pytorch_class(cls: type) -> bool:
    """Whether PyTorch defines `cls`."""
    return str(cls.__module__).partition(".")[0] == "torch"


def takes_a_seed(function: object) -> bool:
    """Whether a function or class draws a seed from the system if it is given none."""
    return getattr(function, "__name__", None) in _SEEDED


def is_pure(function: object, module: object) -> bool:
    """Whether a function or class of `module` is known to depend only on what it is given."""
    name = getattr(function, "__name__", None)
    if is_trusted(module) and not str(module).startswith("importlib"):
        return name not in _IMPURE
    return name in _PURE.get(str(module), ())


def may_draw(module: object) -> bool:
    """Whether a trusted module's functions can use NumPy's global generator."""
    return str(module).startswith(("numpy.random", "scipy"))


def is_harmless(function: types.FunctionType) -> bool:
    """Whether a function of another library is known only to print or read."""
    return (function.__module__, function.__qualname__) in _HARMLESS


def is_progress_bar(cls: type) -> bool:
    """Whether `cls` is tqdm's.

    A computed name is not taken to reach a bar's clock or its lock. Its count is still compared.
    """
    return str(cls.__module__).partition(".")[0] == "tqdm"


def is_reflective(function: object) -> bool:
    """Whether a trusted function can reach attributes that no bytecode names."""
    standard = getattr(function, "__module__", None) not in ("torch", "numpy")
    return standard and getattr(function, "__name__", type(function).__name__) in _REFLECTIVE
