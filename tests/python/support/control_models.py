"""Small models with branches, loops, sequences, and sizes that depend on values.

Each takes `x` of shape [n, t, 8], and gives `y` of shape [n, 4].
"""

import re

import numpy as np
import onnx
from onnx import numpy_helper

CONSTANTS = """
    zero = Constant<value = int64 {0}>()
    one = Constant<value = int64 {1}>()
    two = Constant<value = int64 {2}>()
    first = Constant<value = int64[1] {0}>()
    time = Constant<value = int64[1] {1}>()
    nought = Constant<value = float {0}>()
    yes = Constant<value = bool {1}>()
    sizes = Shape(x)
    steps = Gather(sizes, one)
    start = Gather<axis = 1>(x, zero)
"""

# Each body makes `h` of shape [n, 8]. A name such as `w1` is a matrix of 8 by 8, and `b1` a bias.
BODIES = {
    "branch_on_data": """
        mean = ReduceMean<keepdims = 0>(x)
        is_positive = Greater(mean, nought)
        h = If(is_positive) <
            then_branch = a () => (p) { m = Gemm(start, w1, b1)  p = Relu(m) },
            else_branch = b () => (q) { k = MatMul(start, w2)  l = Tanh(k)  q = MatMul(l, w3) }>
    """,
    "recurrence": """
        h = Loop(steps, yes, start) <body = b (int64 i, bool c, float[n, 8] s) => (bool d, float[n, 8] next) {
            d = Identity(c)
            row = Gather<axis = 1>(x, i)
            p = Gemm(row, w1, b1)
            q = MatMul(s, w2)
            sum = Add(p, q)
            next = Tanh(sum)
        }>
    """,
    "loop_until": """
        limit = Constant<value = float {0.3}>()
        half = Constant<value = float {0.5}>()
        h = Loop("", yes, start) <body = b (int64[1] i, bool c, float[n, 8] s) => (bool d, float[n, 8] next) {
            p = MatMul(s, w1)
            q = Tanh(p)
            next = Mul(q, half)
            largest = ReduceMax<keepdims = 0>(next)
            d = Greater(largest, limit)
        }>
    """,
    "scan": """
        embedded = MatMul(x, w3)
        last, all = Scan(start, embedded) <
            num_scan_inputs = 1, scan_input_axes = [1], scan_input_directions = [1],
            scan_output_axes = [1], scan_output_directions = [1],
            body = b (float[n, 8] s, float[n, 8] row) => (float[n, 8] next, float[n, 8] shown) {
                p = MatMul(s, w1)
                sum = Add(p, row)
                next = Tanh(sum)
                shown = MatMul(next, w2)
            }>
        earliest = Gather<axis = 1>(all, zero)
        h = Add(last, earliest)
    """,
    "scan_of_vectors": """
        all = Scan(start) <num_scan_inputs = 1, body = b (float[8] row) => (float[8] shown) {
            p = MatMul(row, w1)
            shown = Tanh(p)
        }>
        h = Identity(all)
    """,
    "growing_state": """
        seed = Unsqueeze(start, time)
        all = Loop(steps, yes, seed) <body = b (int64 i, bool c, float[n, ?, 8] s) => (bool d, float[n, ?, 8] next) {
            d = Identity(c)
            p = MatMul(s, w1)
            q = ReduceMean<axes = [1]>(p)
            r = Tanh(q)
            next = Concat<axis = 1>(s, r)
        }>
        h = ReduceMean<axes = [1], keepdims = 0>(all)
    """,
    "branch_in_nested_loops": """
        h = Loop(two, yes, start) <body = outer (int64 i, bool c, float[n, 8] s) => (bool d, float[n, 8] next) {
            d = Identity(c)
            p = MatMul(s, w1)
            next = Loop(steps, yes, p) <body = inner (int64 j, bool e, float[n, 8] u) => (bool f, float[n, 8] v) {
                f = Identity(e)
                is_first = Equal(j, i)
                v = If(is_first) <
                    then_branch = a () => (k) { g = MatMul(u, w2)  k = Tanh(g) },
                    else_branch = b () => (l) { row = Gather<axis = 1>(x, j)  m = Add(u, row)  l = Tanh(m) }>
            }>
        }>
    """,
    "list_built_in_loop": """
        rows = SplitToSequence<axis = 1, keepdims = 0>(x)
        count = SequenceLength(rows)
        none = SequenceEmpty<dtype = 1>()
        list = Loop(count, yes, none) <
            body = b (int64 i, bool c, seq(float[n, 8]) s) => (bool d, seq(float[n, 8]) next) {
            d = Identity(c)
            row = SequenceAt(rows, i)
            p = MatMul(row, w1)
            q = Relu(p)
            next = SequenceInsert(s, q)
        }>
        all = ConcatFromSequence<axis = 1, new_axis = 1>(list)
        h = ReduceMean<axes = [1], keepdims = 0>(all)
    """,
    "edited_list": """
        p = MatMul(start, w1)
        four = Constant<value = int64 {4}>()
        halves = SplitToSequence<axis = -1>(p, four)
        left = SequenceAt(halves, zero)
        gate = Sigmoid(left)
        longer = SequenceInsert(halves, gate, one)
        shorter = SequenceErase(longer, zero)
        h = ConcatFromSequence<axis = 1>(shorter)
    """,
    "loop_that_never_runs": """
        trips = Sub(steps, steps)
        p = MatMul(start, w2)
        h = Loop(trips, yes, p) <body = b (int64 i, bool c, float[n, 8] s) => (bool d, float[n, 8] next) {
            d = Identity(c)
            row = Gather<axis = 1>(x, i)
            next = Add(s, row)
        }>
    """,
    "chosen_steps": """
        level = ReduceMean<axes = [0, 2], keepdims = 0>(x)
        is_loud = Greater(level, nought)
        loud = Compress<axis = 1>(x, is_loud)
        p = MatMul(loud, w1)
        q = Tanh(p)
        sum = ReduceSum<keepdims = 0>(q, time)
        h = Add(sum, start)
    """,
    "no_chosen_steps": """
        level = ReduceMean<axes = [0, 2], keepdims = 0>(x)
        high = Constant<value = float {100}>()
        is_loud = Greater(level, high)
        places = NonZero(is_loud)
        flat = Squeeze(places, first)
        embedded = MatMul(x, w2)
        loud = Gather<axis = 1>(embedded, flat)
        p = MatMul(loud, w1)
        q = Softmax(p)
        sum = ReduceSum<keepdims = 0>(q, time)
        mean = ReduceMean<axes = [1], keepdims = 0>(embedded)
        h = Add(sum, mean)
    """,
    "length_from_data": """
        largest = ReduceMax<keepdims = 0>(x)
        rounded = Ceil(largest)
        length = Cast<to = 7>(rounded)
        places = Range(zero, length, one)
        wrapped = Mod(places, steps)
        embedded = MatMul(x, w1)
        picked = Gather<axis = 1>(embedded, wrapped)
        distinct = Unique(wrapped)
        count = Shape(distinct)
        best, order = TopK<axis = 1>(picked, count)
        h = ReduceMean<axes = [1], keepdims = 0>(best)
    """,
}


def control_model(name: str) -> onnx.ModelProto:
    """Returns the model with this body, and with seeded weights."""
    text = f"""
        <ir_version: 8, opset_import: ["" : 17]>
        {name} (float[n, t, 8] x) => (float[n, 4] y) {{ {CONSTANTS} {BODIES[name]} y = MatMul(h, head) }}
    """
    model = onnx.parser.parse_model(text)
    shapes = {weight: (8, 8) if weight[0] == "w" else (8,) for weight in sorted(re.findall(r"\b[wb]\d\b", text))}
    rng = np.random.default_rng(0)
    for weight, shape in (shapes | {"head": (8, 4)}).items():
        model.graph.initializer.append(numpy_helper.from_array(rng.normal(0, 0.3, shape).astype("f"), weight))
    return model
