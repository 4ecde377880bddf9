{# The frame of a tuned language model. hal.py fills it in. #}
module @module {
{{ globals }}
util.global private @device : !hal.device
// The threads of a CPU.
util.global private @workers : index

util.initializer {
  %zero = arith.constant 0 : index
  %any = arith.constant -1 : i64
  %device = hal.devices.get %zero : !hal.device
  util.global.store %device, @device : !hal.device
  %known, %threads = hal.device.query<%device : !hal.device> key("hal.dispatch" :: "concurrency") : i1, i32 = 1 : i32
  %workers = arith.index_cast %threads : i32 to index
  util.global.store %workers, @workers : index
{{ load_executables }}
  util.return
}

{{ executables }}

{{ parameters }}

util.func private @allocate(%bytes: index) -> !hal.buffer {
  %any = arith.constant -1 : i64
  %memory = hal.memory_type<"DeviceVisible|DeviceLocal"> : i32
  %usage = hal.buffer_usage<"Transfer|DispatchStorage"> : i32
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
{{ ops }}

{{ entries }}
}
