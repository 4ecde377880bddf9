{# One table of tables.py. Address space 1 is global memory on both NVIDIA and AMD. #}
@{{ name }}_words = internal addrspace(1) constant [{{ words | length }} x i32] [i32 {{ words | join(", i32 ") }}], align 64

define i32 @{{ name }}(i32 %index) alwaysinline {
  %wide = zext i32 %index to i64
  %at = getelementptr inbounds i32, ptr addrspace(1) @{{ name }}_words, i64 %wide
  %word = load i32, ptr addrspace(1) %at, align 4
  ret i32 %word
}
