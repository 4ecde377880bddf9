{#
Two functions that let IREE update a pool in the caller's memory. An entry point passes its pool through
`borrow`, and writes back only the pages that `pending` gives.

IREE takes a mutable argument for one that it must not change. It copies all of it before the second layer's
write, and copies that back at the end, so a token would take longer the larger the pool is.
#}
{% set probe = "tensor<1x%dx%s>" % (probed, element) %}
{% macro probe_of(name) %}tensor.extract_slice {{ name }}[0, 0] [1, {{ probed }}] [1, 1] : {{ builtin }} to {{ probe }}{% endmacro %}
{% macro with_probe(name, values) %}tensor.insert_slice {{ values }} into {{ name }}[0, 0] [1, {{ probed }}] [1, 1] : {{ probe }} into {{ builtin }}{% endmacro %}
{% macro invert(name, values) %}
  {{ name }} = linalg.generic {indexing_maps = [affine_map<(i, j) -> (i, j)>, affine_map<(i, j) -> (i, j)>], iterator_types = ["parallel", "parallel"]}
      ins({{ values }} : {{ probe }}) outs(%empty : {{ probe }}) {
  ^bb0(%value: {{ element }}, %unused: {{ element }}):
    %bits = arith.bitcast %value : {{ element }} to {{ bits }}
    %inverted = arith.xori %bits, %ones : {{ bits }}
    %result = arith.bitcast %inverted : {{ bits }} to {{ element }}
    linalg.yield %result : {{ element }}
  } -> {{ probe }}
{% endmacro %}

// The same pool, behind a barrier that hides where it came from.
func.func private @tank.borrow.{{ name }}(%pool: {{ type }}) -> {{ type }} attributes {tank.alias} {
  %zero = arith.constant 0 : index
  %given = torch_c.to_builtin_tensor %pool : {{ type }} -> {{ builtin }}
  %pages = tensor.dim %given, %zero : {{ builtin }}
  %hidden = util.optimization_barrier %given : {{ builtin }}
  %sized = flow.tensor.tie_shape %hidden : {{ builtin }}{ %pages }
  %result = torch_c.from_builtin_tensor %sized : {{ builtin }} -> {{ type }}
  return %result : {{ type }}
}

// No page if `updated` is still in the memory of `pool`, and all if a compiler has made a copy after all.
// To find out, it inverts the first bits of the one, looks for them in the other, and inverts them again.
func.func private @tank.pending.{{ name }}(%updated: {{ type }}, %pool: {{ type }}) -> {{ type }} attributes {tank.alias} {
  %zero = arith.constant 0 : index
  %none = arith.constant 0 : i32
  %ones = arith.constant -1 : {{ bits }}
  %empty = tensor.empty() : {{ probe }}
  %given = torch_c.to_builtin_tensor %pool : {{ type }} -> {{ builtin }}
  %pages = tensor.dim %given, %zero : {{ builtin }}
  %latest = torch_c.to_builtin_tensor %updated : {{ type }} -> {{ builtin }}
  %first = {{ probe_of("%latest") }}
{{ invert("%mark", "%first") }}
  %marked = {{ with_probe("%latest", "%mark") }}

  %written:2 = util.optimization_barrier %marked, %given : {{ builtin }}, {{ builtin }}
  %ours = flow.tensor.tie_shape %written#0 : {{ builtin }}{ %pages }
  %theirs = flow.tensor.tie_shape %written#1 : {{ builtin }}{ %pages }
  %expected = {{ probe_of("%ours") }}
  %seen = {{ probe_of("%theirs") }}
  %start = tensor.splat %none : tensor<1xi32>
  %counts = linalg.generic {indexing_maps = [affine_map<(i, j) -> (i, j)>, affine_map<(i, j) -> (i, j)>, affine_map<(i, j) -> (i)>], iterator_types = ["parallel", "reduction"]}
      ins(%expected, %seen : {{ probe }}, {{ probe }}) outs(%start : tensor<1xi32>) {
  ^bb0(%one: {{ element }}, %other: {{ element }}, %count: i32):
    %one_bits = arith.bitcast %one : {{ element }} to {{ bits }}
    %other_bits = arith.bitcast %other : {{ element }} to {{ bits }}
    %differs = arith.cmpi ne, %one_bits, %other_bits : {{ bits }}
    %increment = arith.extui %differs : i1 to i32
    %sum = arith.addi %count, %increment : i32
    linalg.yield %sum : i32
  } -> tensor<1xi32>
{{ invert("%original", "%expected") }}

  %compared:3 = util.optimization_barrier %ours, %counts, %original : {{ builtin }}, tensor<1xi32>, {{ probe }}
  %sized = flow.tensor.tie_shape %compared#0 : {{ builtin }}{ %pages }
  %restored = {{ with_probe("%sized", "%compared#2") }}
  %differences = tensor.extract %compared#1[%zero] : tensor<1xi32>
  %shared = arith.cmpi eq, %differences, %none : i32
  %pending = arith.select %shared, %zero, %pages : index
  %width = arith.constant {{ elements }} : index
  %copied = flow.tensor.slice %restored[%zero, %zero for %pending, %width] : {{ builtin }}{ %pages } -> {{ builtin }}{ %pending }
  %result = torch_c.from_builtin_tensor %copied : {{ builtin }} -> {{ type }}
  return %result : {{ type }}
}
