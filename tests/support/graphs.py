"""Small programs in the two forms that `tank diff` reads: MLIR and Inductor's Python."""

LAYER = """
    %w{i} = util.global.load @blk.{i}.weight : tensor<4x4xf32> loc("/tmp/{salt}/model.py":{i}:1)
    %c{i} = torch.constant.float 1.0e-05
    %h{i} = call @scale.{number}(%x{i}, %c{i}) : (tensor<4x4xf32>, f32) -> tensor<4x4xf32>  // {salt}
    %x{next} = torch.aten.sub %h{i}, %w{i} : tensor<4x4xf32> loc(fused[#loc1, "a)b"])"""
KERNEL = """
# kernel path: /tmp/torchinductor_{salt}/ab/{salt}.py
triton_poi_fused_mul_{number} = async_compile.triton('triton_poi_fused_mul_{number}', '''
@triton.jit
def triton_poi_fused_mul_{number}(in_ptr0, out_ptr0, xnumel):
    tmp{number} = tl.load(in_ptr0 + xnumel)
    tl.store(out_ptr0, tmp{number} * 0.5)
''', cache='/tmp/{salt}')
"""


def mlir(number=0, salt="one", layers=6):
    body = "".join(LAYER.format(i=i, next=i + 1, number=number, salt=salt) for i in range(layers))
    functions = [
        f"  func.func @step(%x0: tensor<4x4xf32>) {{{body}\n    return %x{layers} : tensor<4x4xf32>\n  }}",
        f"  func.func private @scale.{number}(%a: tensor<4x4xf32>, %b: f32) {{\n"
        f"    %0 = torch.vtensor.literal(dense_resource<table_{number}>)\n"
        "    %1 = torch.aten.mul %a, %b, %0 : tensor<4x4xf32>\n    return %1 : tensor<4x4xf32>\n  }",
    ]
    resources = f'{{-#\n  dialect_resources: {{ builtin: {{\n    table_{number}: "0x0400AB"\n  }} }}\n#-}}\n'
    ordered = "\n".join(functions[:: -1 if number else 1])
    return f'#loc1 = loc("{salt}":1:1)\nmodule {{\n{ordered}\n}}\n{resources}'


def inductor(number=0, salt="one"):
    lines = ["def call(args):", "    arg0_1, arg1_1 = args", f"    buf{number} = arg0_1"]
    for i in range(number, number + 8, 2):
        lines += [
            f"    buf{i + 1} = empty_strided_cuda((4,), torch.float16)  # {salt}",
            f"    triton_poi_fused_mul_{number}.run(buf{i}, buf{i + 1}, 4, stream=stream0)",
            f"    buf{i + 2} = torch.ops.aten.sub.Tensor(buf{i + 1}, arg1_1); del buf{i + 1}",
        ]
    return f"# AOT ID: ['{number}']\nimport torch\n{KERNEL.format(number=number, salt=salt)}" + "\n".join(
        lines
    )
