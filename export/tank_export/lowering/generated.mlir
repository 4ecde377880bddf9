{# Calls one op's body. Its arguments are the op's inputs, its scalars, and its other outputs. #}
{% macro mutable(type) %}{{ type | replace("vtensor", "tensor") }}{% endmacro %}
func.func @op(
{% for name, type in dict(given, **results).items() %}
    %{{ name }}: {{ mutable(type) if name in results else type }}{{ "," if not loop.last }}
{% endfor %}
) attributes {torch.assume_strict_symbolic_shapes} {
{% for name, type in given.items() if name in results %}
  %{{ name }}.before = torch.copy.to_vtensor %{{ name }} : {{ type }}
{% endfor %}
  %.after:{{ results | length }} = call @body({% for name in given %}%{{ name }}{{ ".before" if name in results }}{{ ", " if not loop.last }}{% endfor %})
      : ({{ given.values() | join(", ") }}) -> ({{ results.values() | join(", ") }})
{% for name, type in results.items() %}
  torch.overwrite.tensor.contents %.after#{{ loop.index0 }} overwrites %{{ name }} : {{ type }}, {{ mutable(type) }}
{% endfor %}
  return
}
