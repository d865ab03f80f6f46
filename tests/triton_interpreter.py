"""Patches for Triton's interpreter, which conftest.py applies when there is no GPU."""

import dataclasses

import numpy as np

from fused_peft import backends

UNSUPPORTED_BUILDER_METHODS = ["unary_op", "create_erf", "create_rsqrt", "create_fma", "create_clampf"]


def upcast_bf16_bits(bits):
    return (bits.astype(np.uint32) << 16).view(np.float32)


def round_to_bf16_bits(values):
    values = np.asarray(values, dtype=np.float32)
    bits = values.view(np.uint32)
    rounded = (bits + (0x7FFF + ((bits >> 16) & 1))) >> 16
    return np.where(np.isnan(values), 0x7FFF, rounded).astype(np.uint16)


def patch_bf16(monkeypatch):
    """Correct bf16, which the interpreter stores as uint16 and computes on as integers, and enable it in the backend.

    A patched operation upcasts to fp32 and rounds its result to nearest even, as a GPU does. Unary operations and
    reductions raise for bf16 operands.
    """
    import triton.language as tl
    from triton.runtime.interpreter import InterpreterBuilder, ReduceScanOpInterface, TensorHandle

    cast_impl, binary_op, create_dot = (vars(InterpreterBuilder)[n] for n in ("cast_impl", "binary_op", "create_dot"))

    def is_bf16(value):
        return isinstance(value, TensorHandle | tl.tensor) and value.dtype.scalar.is_bf16()

    def upcast(handle):
        return TensorHandle(upcast_bf16_bits(handle.data), tl.float32) if is_bf16(handle) else handle

    def patched_cast(builder, source, target_type):
        if target_type.scalar.is_bf16():
            return TensorHandle(round_to_bf16_bits(upcast(source).data), tl.bfloat16)
        return cast_impl(builder, upcast(source), target_type)

    def patched_binary_op(builder, lhs, rhs, op):
        if not is_bf16(lhs):
            return binary_op(builder, lhs, rhs, op)
        result = binary_op(builder, upcast(lhs), upcast(rhs), op)
        return result if result.data.dtype == bool else patched_cast(builder, result, tl.bfloat16)

    def reject_bf16(original):
        def checked(self, *args):
            if any(map(is_bf16, args[0] if isinstance(args[0], tuple) else args)):
                raise NotImplementedError(f"the interpreter has no bf16 {original.__name__}; upcast to fp32 first")
            return original(self, *args)

        return checked

    replacements = {
        "cast_impl": patched_cast,
        "binary_op": patched_binary_op,
        "create_dot": lambda builder, a, b, *args: create_dot(builder, upcast(a), upcast(b), *args),
        "get_bf16": lambda builder, value: TensorHandle(round_to_bf16_bits([value]), tl.bfloat16),
        **{name: reject_bf16(getattr(InterpreterBuilder, name)) for name in UNSUPPORTED_BUILDER_METHODS},
    }
    for name, replacement in replacements.items():
        monkeypatch.setattr(InterpreterBuilder, name, replacement, raising=name != "get_bf16")
    monkeypatch.setattr(ReduceScanOpInterface, "check_tensor", reject_bf16(ReduceScanOpInterface.check_tensor))
    monkeypatch.setattr(backends, "INTERPRETER_UNSUPPORTED_DTYPES", frozenset())
    backends._get_triton_unsupported_reason.cache_clear()


def remove_overhead(monkeypatch):
    """Skip work that has no effect on results, and that takes most of the interpreter's time.

    The interpreter patches ``triton.language`` at every device function call, although once per module and launch is
    enough. It also computes an overflow check for each integer operation, which it evaluates only in debug mode.
    """
    from triton.runtime import interpreter

    patch_language, run_grid, patched_modules = interpreter._patch_lang, interpreter.GridExecutor.__call__, set()

    def patch_language_once(function):
        if function.__module__ in patched_modules:
            return None
        patched_modules.add(function.__module__)
        return patch_language(function)

    def run_grid_after_reset(executor, *args, **kwargs):
        patched_modules.clear()
        return run_grid(executor, *args, **kwargs)

    builder = interpreter.interpreter_builder
    monkeypatch.setattr(builder, "options", dataclasses.replace(builder.options, sanitize_overflow=False))
    monkeypatch.setattr(interpreter, "_patch_lang", patch_language_once)
    monkeypatch.setattr(interpreter.GridExecutor, "__call__", run_grid_after_reset)
