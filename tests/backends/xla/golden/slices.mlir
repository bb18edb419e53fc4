func.func @main(
    %v0: tensor<2x3x8x8xf32>,
    %v1: tensor<3x1x1xf32>) -> (tensor<2x8x8x2xf32>) {
  %v2 = "stablehlo.slice"(%v0) {start_indices = array<i64: 0, 0, 1, 2>, limit_indices = array<i64: 2, 3, 4, 3>, strides = array<i64: 1, 1, 1, 1>} : (tensor<2x3x8x8xf32>) -> (tensor<2x3x3x1xf32>)
  %v3 = "stablehlo.broadcast_in_dim"(%v1) {broadcast_dimensions = array<i64: 1, 2, 3>} : (tensor<3x1x1xf32>) -> (tensor<2x3x3x1xf32>)
  %v4 = "stablehlo.add"(%v2, %v3) : (tensor<2x3x3x1xf32>, tensor<2x3x3x1xf32>) -> (tensor<2x3x3x1xf32>)
  %v8 = "stablehlo.constant"() {value = dense<"0x0000000000000000"> : tensor<i64>} : () -> (tensor<i64>)
  %v9 = "stablehlo.constant"() {value = dense<"0x0000000000000000"> : tensor<i64>} : () -> (tensor<i64>)
  %v10 = "stablehlo.constant"() {value = dense<"0x0100000000000000"> : tensor<i64>} : () -> (tensor<i64>)
  %v11 = "stablehlo.constant"() {value = dense<"0x0200000000000000"> : tensor<i64>} : () -> (tensor<i64>)
  %v5 = "stablehlo.dynamic_update_slice"(%v0, %v4, %v8, %v9, %v10, %v11) : (tensor<2x3x8x8xf32>, tensor<2x3x3x1xf32>, tensor<i64>, tensor<i64>, tensor<i64>, tensor<i64>) -> (tensor<2x3x8x8xf32>)
  %v6 = "stablehlo.slice"(%v5) {start_indices = array<i64: 0, 0, 0, 0>, limit_indices = array<i64: 2, 3, 8, 8>, strides = array<i64: 1, 2, 1, 1>} : (tensor<2x3x8x8xf32>) -> (tensor<2x2x8x8xf32>)
  %v7 = "stablehlo.transpose"(%v6) {permutation = array<i64: 0, 2, 3, 1>} : (tensor<2x2x8x8xf32>) -> (tensor<2x8x8x2xf32>)
  "func.return"(%v7) : (tensor<2x8x8x2xf32>) -> ()
}
