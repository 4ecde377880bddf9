{# One executable for each kernel: IREE takes a single object for each. #}
{% for export in exports %}
hal.executable private @kernel{{ loop.index0 }} {
  hal.executable.variant public @gpu target({{ target }}) objects([#hal.executable.object<{path = "./{{ export.path }}"}>]) {
    hal.executable.export public @{{ export.name }} ordinal(0) layout(#hal.pipeline.layout<constants = {{ export.constants }}, bindings = [
      {% for name, _ in export.kernel.buffers %}
      #hal.pipeline.binding<storage_buffer{{ "" if name in export.kernel.writes else ", ReadOnly" }}>{{ "," if not loop.last }}
      {% endfor %}
    ]>) count(%device: !hal.device, %x: index, %y: index, %z: index) -> (index, index, index) {
      hal.return %x, %y, %z : index, index, index
    } <workgroup_size = [{{ export.threads }} : index, 1 : index, 1 : index], workgroup_local_memory = {{ export.shared }}>
  }
}
{% endfor %}
