{# The four functions of one entry point. entry_points.py fills them in. #}
// The workspace's size in bytes, from every size of every tensor and each integer argument, in order.
util.func public @{{ name }}.workspace({{ sizes.typed }}) -> index attributes {inlining_policy = #util.inline.never} {
{{ sizing }}
  util.return {{ workspace }} : index
}

// Takes a buffer and a byte offset for each tensor argument and each result, and then those same integers.
util.func public @{{ name }}.record({{ recorded.typed }}) attributes {inlining_policy = #util.inline.never} {
{{ record }}
  util.return
}

util.func public @{{ name }}({{ given.typed }}) -> ({{ views.types }}) attributes {inlining_policy = #util.inline.never} {
  %any = arith.constant -1 : i64
  %dense = hal.encoding_type<dense_row_major> : i32
{{ prepare }}
  %bytes = util.call @{{ name }}.workspace({{ sizes.names }}) : ({{ sizes.types }}) -> index
  %workspace = util.call @allocate(%bytes) : (index) -> !hal.buffer
  %device = util.global.load @device : !hal.device
  %commands = hal.command_buffer.create device(%device : !hal.device) mode(OneShot) categories("Transfer|Dispatch") affinity(%any) : !hal.command_buffer
  util.call @{{ name }}.record({{ recorded.names }}) : ({{ recorded.types }}) -> ()
  hal.command_buffer.finalize<%commands : !hal.command_buffer>
  %now = util.null : !hal.fence
  %done = hal.fence.create device(%device : !hal.device) flags("None") : !hal.fence
  hal.device.queue.execute<%device : !hal.device> affinity(%any) wait(%now) signal(%done) commands(%commands) flags("None")
  util.call @wait(%done) : (!hal.fence) -> ()
  util.return {{ views.names }} : {{ views.types }}
}

// The form that stock IREE also exports, for hosts that pass fences.
util.func public @{{ name }}$async({{ given.typed }}, %ready: !hal.fence, %done: !hal.fence) -> ({{ views.types }}) attributes {iree.reflection = {iree.abi.model = "coarse-fences"}} {
  util.call @wait(%ready) : (!hal.fence) -> ()
  {{ views.names }} = util.call @{{ name }}({{ given.names }}) : ({{ given.types }}) -> ({{ views.types }})
  hal.fence.signal<%done : !hal.fence>
  util.return {{ views.names }} : {{ views.types }}
}
