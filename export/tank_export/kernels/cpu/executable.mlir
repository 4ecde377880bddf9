{# One executable that links every kernel's object file, and calls each through a small shim. #}
{% macro layout(kernel) %}layout(#hal.pipeline.layout<constants = {{ kernel.scalars | length }}, bindings = [{% for name, _ in kernel.buffers %}#hal.pipeline.binding<storage_buffer{{ "" if name in kernel.writes else ", ReadOnly" }}>{{ ", " if not loop.last }}{% endfor %}]>){% endmacro %}
{% macro types(kernel) %}({{ "memref<i8>, index, " * kernel.buffers | length }}{{ "i32, " * kernel.scalars | length }}index, index, index){% endmacro %}
hal.executable private @kernels {
  hal.executable.variant public @cpu target({{ target }}) objects([
    {% for symbol in kernels %}
    #hal.executable.object<{path = "./{{ symbol }}.o"}>{{ "," if not loop.last }}
    {% endfor %}
  ]) {
    {% for symbol, kernel in kernels.items() %}
    hal.executable.export public @{{ symbol }} ordinal({{ loop.index0 }}) {{ layout(kernel) }}
        count(%device: !hal.device, %x: index, %y: index, %z: index) -> (index, index, index) {
      hal.return %x, %y, %z : index, index, index
    }
    {% endfor %}
    builtin.module {
      {% for symbol, kernel in kernels.items() %}
      func.func private @{{ symbol }}_body{{ types(kernel) }} attributes {hal.import.static, llvm.bareptr = true}
      func.func @{{ symbol }}() {
        %zero = arith.constant 0 : index
        {% for _ in kernel.buffers %}
        {% set i = loop.index0 %}
        %binding{{ i }} = hal.interface.binding.subspan {{ layout(kernel) }} binding({{ i }}) offset(%zero) : memref<1xi8>
        %base{{ i }}, %offset{{ i }}, %size{{ i }}, %stride{{ i }} = iree_codegen.extract_strided_metadata %binding{{ i }} : memref<1xi8> -> memref<i8>, index, index, index
        {% endfor %}
        {% for _ in kernel.scalars %}
        %scalar{{ loop.index0 }} = hal.interface.constant.load {{ layout(kernel) }} ordinal({{ loop.index0 }}) : i32
        {% endfor %}
        {% for axis in range(3) %}
        %group{{ axis }} = hal.interface.workgroup.id[{{ axis }}] : index
        {% endfor %}
        func.call @{{ symbol }}_body({% for _ in kernel.buffers %}%base{{ loop.index0 }}, %offset{{ loop.index0 }}, {% endfor %}{% for _ in kernel.scalars %}%scalar{{ loop.index0 }}, {% endfor %}%group0, %group1, %group2) : {{ types(kernel) }} -> ()
        return
      }
      {% endfor %}
    }
  }
}
