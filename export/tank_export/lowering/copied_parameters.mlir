{# One allocation, in which the matrices that share a kernel are adjacent. #}
util.global private @parameters : !hal.buffer
util.global private mutable @filled = false

util.initializer {
  %bytes = arith.constant {{ bytes }} : index
  %parameters = util.call @allocate(%bytes) : (index) -> !hal.buffer
  util.global.store %parameters, @parameters : !hal.buffer
  util.return
}

// For a host that fills the allocation itself, which can be much faster. The reflection has the offsets.
util.func public @tank.parameters() -> !hal.buffer attributes {iree.reflection = {offsets = {{ offsets }}}} {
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
  %scope = util.buffer.constant : !util.buffer = "model"
{{ constants }}
  %now = util.null : !hal.fence
  %loaded = hal.fence.create device(%device : !hal.device) flags("None") : !hal.fence
  %parameters = util.global.load @parameters : !hal.buffer
  io_parameters.gather<%device : !hal.device> affinity(%any) wait(%now) signal(%loaded) {
    {{ pieces }}
  }
  util.call @wait(%loaded) : (!hal.fence) -> ()
  %true = arith.constant true
  util.global.store %true, @filled : i1
  util.return
}
