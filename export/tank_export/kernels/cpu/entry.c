{# A template: one specialization of a kernel, with the signature that executable.mlir calls. #}
#define W {{ lanes }}
#define KERNEL_{{ function }}
{% for name, value in constants %}
#define {{ name }} {{ value }}
{% endfor %}
#include "{{ file }}.c"
{% set shares = ("counters", "i32") in kernel.buffers %}
{% if shares %}
#include "sharing.h"
{% endif %}

void {{ symbol }}(
    {% for name, _ in kernel.buffers %}
    char *{{ name }}_base, long {{ name }}_offset,
    {% endfor %}
    {% for name in kernel.scalars %}
    int {{ name }}_value,
    {% endfor %}
    long group_x, long group_y, long group_z) {
  struct arguments a = {
      {% for name, _ in kernel.buffers if name != "counters" %}
      .{{ name }} = (void *)({{ name }}_base + {{ name }}_offset),
      {% endfor %}
      {% for name in kernel.scalars if name not in ("workers", "tiles_x", "tiles_y") %}
      .{{ name }} = {{ name }}_value,
      {% endfor %}
      .group_x = group_x, .group_y = group_y, .group_z = group_z};
  {% if "tiles_x" in kernel.scalars %}
  struct sharing sharing = {(void *)(counters_base + counters_offset), workers_value, tiles_x_value * tiles_y_value, group_x};
  for (long tile; (tile = take_tile(&sharing)) >= 0;) {
    a.group_x = tile % tiles_x_value, a.group_y = tile / tiles_x_value;
    {{ function }}(&a);
  }
  await_the_others(&sharing);
  {% else %}
  {{ function }}(&a);
  {% if shares %}
  if (!group_x && !group_y) clear_counters((void *)(counters_base + counters_offset), workers_value);
  {% endif %}
  {% endif %}
}
