data: SequentialXor
