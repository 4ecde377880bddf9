{# The frame of a tuned language model. hal.py fills it in. #}
{% set storage = "Transfer|DispatchStorage" %}
{% macro integers(entry) %}{% for a in entry.arguments %}{% for i in a.integers %}{{ i }} {% endfor %}{% endfor %}{% endmacro %}
{% macro typed(names, type) %}{% for name in names %}%{{ name }}: {{ type }}{{ ", " if not loop.last }}{% endfor %}{% endmacro %}
{% macro public_arguments(entry) %}{% for a in entry.arguments %}%{{ a.name }}_in: {{ "!hal.buffer_view" if a.tensor else "i64" }}{{ ", " if not loop.last }}{% endfor %}{% endmacro %}
{% macro views(entry) %}{{ (["!hal.buffer_view"] * entry.results | length) | join(", ") }}{% endmacro %}
module @module {
{{ executables }}
util.global private @device : !hal.device
{% for variant in variants %}
util.global private {{ variant.split("::")[0] }}.loaded : !hal.executable
{% endfor %}
{% for buffer in parameters | map(attribute="1.buffer") | unique %}
util.global private {{ buffer }} : !hal.buffer
{% endfor %}

util.initializer {
  %zero = arith.constant 0 : index
  %any = arith.constant -1 : i64
  %device = hal.devices.get %zero : !hal.device
  util.global.store %device, @device : !hal.device
  {% for variant in variants %}
  %executable{{ loop.index }} = hal.executable.create device(%device : !hal.device) affinity(%any) target({{ variant }}) : !hal.executable
  util.global.store %executable{{ loop.index }}, {{ variant.split("::")[0] }}.loaded : !hal.executable
  {% endfor %}
  {% if parameter_bytes %}
  // One allocation, in which the matrices that share a kernel are adjacent.
  %bytes = arith.constant {{ parameter_bytes }} : index
  %parameters = util.call @allocate(%bytes) : (index) -> !hal.buffer
  util.global.store %parameters, @parameters : !hal.buffer
  util.return
}

util.global private mutable @filled = false

// For a host that fills the allocation itself, which can be much faster. The reflection has the offsets.
util.func public @tank.parameters() -> !hal.buffer attributes {iree.reflection = {offsets = {{ offsets | quoted }}}} {
  %true = arith.constant true
  util.global.store %true, @filled : i1
  %parameters = util.global.load @parameters : !hal.buffer
  util.return %parameters : !hal.buffer
}

// Otherwise the first call of an entry point fills it.
util.func public @tank.fill() attributes {inlining_policy = #util.inline.never} {
  %filled = util.global.load @filled : i1
  cf.cond_br %filled, ^done, ^fill
^done:
  util.return
^fill:
  %start = arith.constant 0 : i64
  %any = arith.constant -1 : i64
  %device = util.global.load @device : !hal.device
  %parameters = util.global.load @parameters : !hal.buffer
  {% else %}
  %start = arith.constant 0 : i64
  {% endif %}
  %scope = util.buffer.constant : !util.buffer = "model"
  {% for name, place, size in parameters %}
  %name{{ loop.index }} = util.buffer.constant : !util.buffer = {{ name | quoted }}
  %size{{ loop.index }} = arith.constant {{ size }} : index
  %at{{ loop.index }} = arith.constant {{ place.offset }} : index
  {% endfor %}
  %now = util.null : !hal.fence
  %loaded = hal.fence.create device(%device : !hal.device) flags("None") : !hal.fence
  {% if parameter_bytes %}
  io_parameters.gather<%device : !hal.device> affinity(%any) wait(%now) signal(%loaded) {
    {% for _ in parameters %}
    %scope::%name{{ loop.index }}[%start] -> %parameters[%at{{ loop.index }} for %size{{ loop.index }}] : !hal.buffer{{ "," if not loop.last }}
    {% endfor %}
  }
  {% elif parameters %}
  // Each parameter is used where the file is mapped.
  %memory = hal.memory_type<"DeviceVisible|DeviceLocal"> : i32
  %usage = hal.buffer_usage<"{{ storage }}|SharingImmutable"> : i32
  %mapped:{{ parameters | length }} = io_parameters.load<%device : !hal.device> affinity(%any) wait(%now) signal(%loaded) type(%memory) usage(%usage) {
    {% for _ in parameters %}
    %scope::%name{{ loop.index }}[%start] : !hal.buffer{ %size{{ loop.index }} }{{ "," if not loop.last }}
    {% endfor %}
  }
  {% for _, place, _ in parameters %}
  util.global.store %mapped#{{ loop.index0 }}, {{ place.buffer }} : !hal.buffer
  {% endfor %}
  {% endif %}
  {% if parameters %}
  util.call @wait(%loaded) : (!hal.fence) -> ()
  {% endif %}
  {% if parameter_bytes %}
  %true = arith.constant true
  util.global.store %true, @filled : i1
  {% endif %}
  util.return
}

util.func private @allocate(%bytes: index) -> !hal.buffer {
  %any = arith.constant -1 : i64
  %memory = hal.memory_type<"DeviceVisible|DeviceLocal"> : i32
  %usage = hal.buffer_usage<"{{ storage }}"> : i32
  %device = util.global.load @device : !hal.device
  %allocator = hal.device.allocator<%device : !hal.device> : !hal.allocator
  %buffer = hal.allocator.allocate<%allocator : !hal.allocator> affinity(%any) type(%memory) usage(%usage) : !hal.buffer{ %bytes }
  util.return %buffer : !hal.buffer
}

util.func private @wait(%fence: !hal.fence) {
  %forever = arith.constant -1 : i32
  %status = hal.fence.await until([%fence]) timeout_millis(%forever) flags("None") : i32
  util.status.check_ok %status, "the device failed"
  util.return
}

// A command buffer that can be submitted many times.
util.func public @tank.begin() -> !hal.command_buffer {
  %any = arith.constant -1 : i64
  %device = util.global.load @device : !hal.device
  %commands = hal.command_buffer.create device(%device : !hal.device) mode("None") categories("Transfer|Dispatch") affinity(%any) : !hal.command_buffer
  util.return %commands : !hal.command_buffer
}

// Later commands wait for earlier ones. At least one command must precede it.
util.func public @tank.barrier(%commands: !hal.command_buffer) {
  hal.command_buffer.execution_barrier<%commands : !hal.command_buffer> source("Dispatch|Transfer|CommandRetire") target("CommandIssue|Dispatch|Transfer") flags("None")
  util.return
}

// One function for each op. They are public only because IREE crashes when it optimizes their arguments.
{% for op in ops %}
// {{ op.op }}
util.func public @{{ op.name }}(%commands: !hal.command_buffer, %workspace: !hal.buffer, %scratch_at: index
    {%- for name in op.tensors %}, %{{ name }}: !hal.buffer, %{{ name }}_at: index{% endfor %}
    {%- for name in op.integers %}, %{{ name }}: index{% endfor %}) attributes {inlining_policy = #util.inline.never} {
{{ op.body }}
  util.return
}

{% endfor %}
{% for entry in entries %}
{% set sizes = integers(entry).split() %}
{% set tensors = entry.arguments | selectattr("tensor") | map(attribute="name") | list %}
{% set results = range(entry.results | length) | list %}
// The workspace's size in bytes, from every size of every tensor and each integer argument, in order.
util.func public @{{ entry.name }}.workspace({{ typed(sizes, "index") }}) -> index attributes {inlining_policy = #util.inline.never} {
{{ entry.sizing }}
  util.return {{ entry.workspace }} : index
}

// Takes a buffer and a byte offset for each tensor argument and each result, and then those same integers.
util.func public @{{ entry.name }}.record(%commands: !hal.command_buffer, %workspace: !hal.buffer
    {%- for name in tensors %}, %{{ name }}: !hal.buffer, %{{ name }}_at: index{% endfor %}
    {%- for i in results %}, %result{{ i }}: !hal.buffer, %result{{ i }}_at: index{% endfor %}, {{ typed(sizes, "index") }}) attributes {inlining_policy = #util.inline.never} {
{{ entry.record }}
  util.return
}

util.func public @{{ entry.name }}({{ public_arguments(entry) }}) -> ({{ views(entry) }}) attributes {inlining_policy = #util.inline.never} {
  %zero = arith.constant 0 : index
  %any = arith.constant -1 : i64
  {% if parameter_bytes %}
  util.call @tank.fill() : () -> ()
  {% endif %}
  %dense = hal.encoding_type<dense_row_major> : i32
  {% for a in entry.arguments %}
  {% if a.tensor %}
  {% for size in a.sizes %}
  %{{ a.integers[loop.index0] }} = {% if size is none %}hal.buffer_view.dim<%{{ a.name }}_in : !hal.buffer_view>[{{ loop.index0 }}]{% else %}arith.constant {{ size }}{% endif %} : index
  {% endfor %}
  %{{ a.name }}_type = {{ a.element }}
  hal.buffer_view.assert<%{{ a.name }}_in : !hal.buffer_view> message("input{{ loop.index0 }}") shape([{{ "%" if a.integers }}{{ a.integers | join(", %") }}]) type(%{{ a.name }}_type) encoding(%dense)
  %{{ a.name }} = hal.buffer_view.buffer<%{{ a.name }}_in : !hal.buffer_view> : !hal.buffer
  {% else %}
  %{{ a.name }} = arith.index_cast %{{ a.name }}_in : i64 to index
  {% endif %}
  {% endfor %}
{{ entry.shapes }}
  {% for result in entry.results %}
  %result{{ loop.index0 }} = util.call @allocate({{ result.bytes }}) : (index) -> !hal.buffer
  %type{{ loop.index0 }} = hal.element_type<{{ result.element }}> : i32
  %view{{ loop.index0 }} = hal.buffer_view.create buffer(%result{{ loop.index0 }} : !hal.buffer)[%zero, {{ result.bytes }}] shape([{{ result.shape }}]) type(%type{{ loop.index0 }}) encoding(%dense) : !hal.buffer_view
  {% endfor %}
  {% set size_types = (["index"] * sizes | length) | join(", ") %}
  %bytes = util.call @{{ entry.name }}.workspace(%{{ sizes | join(", %") }}) : ({{ size_types }}) -> index
  %workspace = util.call @allocate(%bytes) : (index) -> !hal.buffer
  %device = util.global.load @device : !hal.device
  %commands = hal.command_buffer.create device(%device : !hal.device) mode(OneShot) categories("Transfer|Dispatch") affinity(%any) : !hal.command_buffer
  util.call @{{ entry.name }}.record(%commands, %workspace, {% for name in tensors %}%{{ name }}, %zero, {% endfor %}{% for i in results %}%result{{ i }}, %zero, {% endfor %}%{{ sizes | join(", %") }})
      : (!hal.command_buffer, !hal.buffer, {{ "!hal.buffer, index, " * (tensors + results) | length }}{{ size_types }}) -> ()
  hal.command_buffer.finalize<%commands : !hal.command_buffer>
  %now = util.null : !hal.fence
  %done = hal.fence.create device(%device : !hal.device) flags("None") : !hal.fence
  hal.device.queue.execute<%device : !hal.device> affinity(%any) wait(%now) signal(%done) commands(%commands) flags("None")
  util.call @wait(%done) : (!hal.fence) -> ()
  util.return %view{{ results | join(", %view") }} : {{ views(entry) }}
}

// The form that stock IREE also exports, for hosts that pass fences.
util.func public @{{ entry.name }}$async({{ public_arguments(entry) }}, %ready: !hal.fence, %done: !hal.fence) -> ({{ views(entry) }}) attributes {iree.reflection = {iree.abi.model = "coarse-fences"}} {
  util.call @wait(%ready) : (!hal.fence) -> ()
  %views:{{ results | length }} = util.call @{{ entry.name }}({% for a in entry.arguments %}%{{ a.name }}_in{{ ", " if not loop.last }}{% endfor %})
      : ({% for a in entry.arguments %}{{ "!hal.buffer_view" if a.tensor else "i64" }}{{ ", " if not loop.last }}{% endfor %}) -> ({{ views(entry) }})
  hal.fence.signal<%done : !hal.fence>
  util.return %views#{{ results | join(", %views#") }} : {{ views(entry) }}
}

{% endfor %}
}
