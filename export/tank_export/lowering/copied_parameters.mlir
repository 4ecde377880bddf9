{# Each segment is a buffer, in which the matrices that share a kernel are adjacent. #}
util.global private @segments : !util.list<!hal.buffer>
util.global private mutable @filled = false

util.initializer {
  %count = arith.constant {{ count }} : index
  %segments = util.list.create %count : !util.list<!hal.buffer>
  util.list.resize %segments, %count : !util.list<!hal.buffer>
  util.global.store %segments, @segments : !util.list<!hal.buffer>
  util.return
}

// For a host that chooses each segment's memory. What is recorded from now on reads it there.
util.func public @tank.place(%segment: index, %buffer: !hal.buffer, %at: index, %size: index) attributes {inlining_policy = #util.inline.never} {
  %true = arith.constant true
  util.global.store %true, @filled : i1
  %segments = util.global.load @segments : !util.list<!hal.buffer>
  %part = hal.buffer.subspan<%buffer : !hal.buffer>[%at, %size] : !hal.buffer
  util.list.set %segments[%segment], %part : !util.list<!hal.buffer>
  util.return
}

// Puts all segments into one allocation, which the host may fill itself. The reflection has the offsets.
util.func public @tank.parameters() -> !hal.buffer attributes {inlining_policy = #util.inline.never, iree.reflection = {offsets = {{ offsets }}}} {
  %bytes = arith.constant {{ bytes }} : index
  %parameters = util.call @allocate(%bytes) : (index) -> !hal.buffer
{{ placing }}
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
  %scope = util.buffer.constant : !util.buffer = "model"
{{ constants }}
  %now = util.null : !hal.fence
  %loaded = hal.fence.create device(%device : !hal.device) flags("None") : !hal.fence
  %parameters = util.call @tank.parameters() : () -> !hal.buffer
  io_parameters.gather<%device : !hal.device> affinity(%any) wait(%now) signal(%loaded) {
    {{ pieces }}
  }
  util.call @wait(%loaded) : (!hal.fence) -> ()
  util.return
}
