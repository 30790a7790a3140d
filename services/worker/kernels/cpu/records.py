"""Named tuples of integers, passed to kernels as arrays.

Numba identifies and converts each field of a tuple at every call, which can take longer than a small kernel.
"""

from typing import Any

import numpy as np
from numba import types
from numba.extending import intrinsic

from fourstroke.worker.kernels.cpu.machine import Array
from fourstroke.worker.kernels.cpu.simd import Builder, Value


def as_record(*tuples: tuple[int, ...]) -> Array:
    """Their fields, end to end."""
    return np.array([field for each in tuples for field in each], np.int64)


@intrinsic  # type: ignore[untyped-decorator]
def read_record(_context: Any, named: Any, record: Any, number: Any) -> Any:
    """Tuple `number` of a record that holds tuples of the class `named`."""
    kind = types.NamedUniTuple(types.int64, len(named.instance_class._fields), named.instance_class)

    def generate(context: Any, builder: Builder, _signature: Any, values: Any) -> Value:
        fields = context.make_array(record)(context, builder, values[1]).data
        tuples = builder.bitcast(fields, context.get_value_type(kind).as_pointer())
        return builder.load(builder.gep(tuples, [values[2]]))

    return kind(named, record, types.intp), generate
