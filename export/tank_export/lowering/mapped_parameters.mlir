{# Each parameter is used where the file is mapped. #}
{{ globals }}

util.initializer {
  %start = arith.constant 0 : i64
  %any = arith.constant -1 : i64
  %device = util.global.load @device : !hal.device
  %scope = util.buffer.constant : !util.buffer = "model"
{{ constants }}
  %now = util.null : !hal.fence
  %loaded = hal.fence.create device(%device : !hal.device) flags("None") : !hal.fence
  %memory = hal.memory_type<"DeviceVisible|DeviceLocal"> : i32
  %usage = hal.buffer_usage<"Transfer|DispatchStorage|SharingImmutable"> : i32
  %mapped:{{ count }} = io_parameters.load<%device : !hal.device> affinity(%any) wait(%now) signal(%loaded) type(%memory) usage(%usage) {
    {{ pieces }}
  }
{{ stores }}
  util.call @wait(%loaded) : (!hal.fence) -> ()
  util.return
}
