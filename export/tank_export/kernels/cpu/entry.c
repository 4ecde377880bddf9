{# A template: one specialization of a kernel, with the signature that executable.mlir calls. #}
#define W {{ lanes }}
#define KERNEL_{{ function }}
{% for name, value in constants %}
#define {{ name }} {{ value }}
{% endfor %}
#include "{{ file }}.c"

void {{ symbol }}(
    {% for name, _ in kernel.buffers %}
    char *{{ name }}_base, long {{ name }}_offset,
    {% endfor %}
    {% for name in kernel.scalars %}
    int {{ name }}_value,
    {% endfor %}
    long group_x, long group_y, long group_z) {
  {{ function }}(&(const struct arguments){
      {% for name, _ in kernel.buffers %}
      .{{ name }} = (void *)({{ name }}_base + {{ name }}_offset),
      {% endfor %}
      {% for name in kernel.scalars %}
      .{{ name }} = {{ name }}_value,
      {% endfor %}
      .group_x = group_x, .group_y = group_y, .group_z = group_z});
}
