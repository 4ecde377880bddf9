{# entry_points.py fills this in for the entry points that return every layer's input. #}
// As `record`, for the layers from `%first` up to `%end`. After the results it takes the other tensors that
// pass between layers, and at its end the `layer` operand of each state. The reflection describes both.
util.func public @{{ name }}.record_layers({{ arguments.typed }}) attributes {inlining_policy = #util.inline.never, iree.reflection = {sections = {{ sections }}}} {
{{ body }}
  util.return
}

