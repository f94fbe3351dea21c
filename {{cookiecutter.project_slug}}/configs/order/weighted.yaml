_target_: readers.orders.weighted
weights: null # one for each class or each example, or a .npy file of them; null balances the classes
