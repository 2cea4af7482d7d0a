; The fast way from Python into a kernel: one CPython fast-call function that serves them all.
; function.py says how it works, and builds what it reads. Its `self` is the tuple
; (header, plans, plan, call, finish).

; The packed function, the numbers of parameters, implicit sizes and words in a key, whether to keep
; the GIL, whether there is a result, whether a call has hints, and each parameter's kind: a rank,
; -1 (integer) or -2 (float).
%Header = type { ptr, i64, i64, i64, i64, i64, i64, [0 x i64] }

; The hints are one more argument, with a word that says how to read each parameter: 0 as usual, -1
; as a buffer whose dtype Python has checked, and otherwise as a PyTorch tensor whose storage ends at
; that address. A last word is the address of the function that describes such a tensor.

; DLTensor: data, device type and number, ndim, dtype, shape, strides in elements, byte offset.
%Tensor = type { i64, i32, i32, i32, i32, ptr, ptr, i64 }

; A plan is a rule for each parameter, then the implicit sizes.
; An array's rule: where its bytes begin and end, its offset, its alignment, and whether it is
; written. A scalar's: the least and the greatest value that its bits may have under a mask.
%Rule = type { i64, i64, i64, i64, i64 }

; Py_buffer: buf, obj, len, itemsize, readonly, ndim, format, shape, strides, suboffsets, internal.
%View = type { ptr, ptr, i64, i64, i32, i32, ptr, ptr, ptr, ptr, ptr }
%Outcome = type { ptr, i64, i64, i64, i64 }

@no_arguments = private constant [1 x i8] zeroinitializer

declare ptr @PyTuple_GetItem(ptr, i64)
declare ptr @PyBytes_AsString(ptr)
declare ptr @PyBytes_FromStringAndSize(ptr, i64)
declare ptr @PyObject_GetItem(ptr, ptr)
declare i32 @PyDict_SetItem(ptr, ptr, ptr)
declare ptr @PyObject_Vectorcall(ptr, ptr, i64, ptr)
declare ptr @PyObject_Type(ptr)
declare i32 @PyObject_GetBuffer(ptr, ptr, i32)
declare void @PyBuffer_Release(ptr)
declare i64 @PyLong_AsLongLong(ptr)
declare double @PyFloat_AsDouble(ptr)
declare ptr @PyErr_Occurred()
declare void @PyErr_Clear()
declare ptr @PyEval_SaveThread()
declare void @PyEval_RestoreThread(ptr)
declare ptr @Py_BuildValue(ptr, ...)
declare void @Py_DecRef(ptr)
declare ptr @memcpy(ptr, ptr, i64)
declare ptr @memset(ptr, i32, i64)
declare ptr @strncpy(ptr, ptr, i64)

define ptr @tensorir_entry(ptr %self, ptr %args, i64 %given, ptr %keywords) nounwind {
entry:
  %header.object = call ptr @PyTuple_GetItem(ptr %self, i64 0)
  %header = call ptr @PyBytes_AsString(ptr %header.object)
  %expected.at = getelementptr %Header, ptr %header, i64 0, i32 1
  %expected = load i64, ptr %expected.at
  %hinted.at = getelementptr %Header, ptr %header, i64 0, i32 6
  %hinted = load i64, ptr %hinted.at
  %count = sub i64 %given, %hinted
  %right.count = icmp eq i64 %count, %expected
  %positional = icmp eq ptr %keywords, null
  %plain = and i1 %right.count, %positional
  br i1 %plain, label %read, label %in.python

read:
  %sizes.at = getelementptr %Header, ptr %header, i64 0, i32 2
  %words.at = getelementptr %Header, ptr %header, i64 0, i32 3
  %kinds = getelementptr %Header, ptr %header, i64 0, i32 7
  %sizes = load i64, ptr %sizes.at
  %words = load i64, ptr %words.at
  %slot.count = add i64 %count, %sizes
  %slots = alloca i64, i64 %slot.count
  %key = alloca i64, i64 %words
  %views = alloca %View, i64 %count
  %view.bytes = mul i64 %count, 80
  call ptr @memset(ptr %views, i32 0, i64 %view.bytes)
  %has.hints = icmp ne i64 %hinted, 0
  br i1 %has.hints, label %given.hints, label %no.hints
given.hints:
  %last.at = getelementptr ptr, ptr %args, i64 %count
  %last = load ptr, ptr %last.at
  %own.hints = call ptr @PyBytes_AsString(ptr %last)
  br label %describe
no.hints:
  %zeros = alloca i64, i64 %count
  %zero.bytes = mul i64 %count, 8
  call ptr @memset(ptr %zeros, i32 0, i64 %zero.bytes)
  br label %describe
describe:
  %hints = phi ptr [ %own.hints, %given.hints ], [ %zeros, %no.hints ]
  %readable = call i1 @read_arguments(ptr %args, i64 %count, ptr %kinds, ptr %hints, ptr %views, ptr %slots, ptr %key)
  br i1 %readable, label %look.up, label %give.up
look.up:
  %plan.object = call ptr @find_plan(ptr %self, ptr %args, i64 %count, ptr %key, i64 %words)
  %refused = icmp eq ptr %plan.object, null
  br i1 %refused, label %give.up, label %check
check:
  %plan = call ptr @PyBytes_AsString(ptr %plan.object)
  %obeyed = call i1 @apply_rules(ptr %plan, i64 %count, ptr %hints, ptr %views, ptr %slots)
  %sizes.from = getelementptr %Rule, ptr %plan, i64 %count
  %sizes.to = getelementptr i64, ptr %slots, i64 %count
  %size.bytes = mul i64 %sizes, 8
  call ptr @memcpy(ptr %sizes.to, ptr %sizes.from, i64 %size.bytes)
  call void @Py_DecRef(ptr %plan.object)
  br i1 %obeyed, label %go, label %give.up
go:
  %result = call ptr @run(ptr %self, ptr %header, ptr %slots)
  call void @release_views(ptr %views, i64 %count)
  ret ptr %result

give.up:
  call void @release_views(ptr %views, i64 %count)
  %error = call ptr @PyErr_Occurred()
  %unsure = icmp eq ptr %error, null
  br i1 %unsure, label %in.python, label %raise
raise:
  ret ptr null
in.python:
  %call = call ptr @PyTuple_GetItem(ptr %self, i64 3)
  %python.result = call ptr @PyObject_Vectorcall(ptr %call, ptr %args, i64 %given, ptr %keywords)
  ret ptr %python.result
}

; Fills in the views, the scalars' slots, and the key: all that the rules in Python depend on.
define internal i1 @read_arguments(ptr %args, i64 %count, ptr %kinds, ptr %hints, ptr %views, ptr %slots, ptr %key) nounwind {
entry:
  %described = alloca %Tensor
  br label %loop
loop:
  %i = phi i64 [ 0, %entry ], [ %next, %record ]
  %cursor = phi ptr [ %key, %entry ], [ %after, %record ]
  %finished = icmp eq i64 %i, %count
  br i1 %finished, label %yes, label %argument
argument:
  %arg.at = getelementptr ptr, ptr %args, i64 %i
  %kind.at = getelementptr i64, ptr %kinds, i64 %i
  %arg = load ptr, ptr %arg.at
  %kind = load i64, ptr %kind.at
  %second = getelementptr i64, ptr %cursor, i64 1
  %third = getelementptr i64, ptr %cursor, i64 2
  %is.array = icmp sge i64 %kind, 0
  br i1 %is.array, label %array, label %scalar

array:
  %view = getelementptr %View, ptr %views, i64 %i
  %hint.at = getelementptr i64, ptr %hints, i64 %i
  %hint = load i64, ptr %hint.at
  %is.tensor = icmp sgt i64 %hint, 0
  %is.untyped = icmp slt i64 %hint, 0
  br i1 %is.tensor, label %tensor, label %buffer
tensor:
  %describer.at = getelementptr i64, ptr %hints, i64 %count
  %describer = load ptr, ptr %describer.at
  %status = call i32 %describer(ptr %arg, ptr %described)
  %is.described = icmp eq i32 %status, 0
  br i1 %is.described, label %convert, label %no
convert:
  %is.converted = call i1 @view_tensor(ptr %described, ptr %view)
  br i1 %is.converted, label %inspect, label %no
buffer:
  %flags = select i1 %is.untyped, i32 24, i32 28 ; PyBUF_STRIDES, or PyBUF_RECORDS_RO
  %error = call i32 @PyObject_GetBuffer(ptr %arg, ptr %view, i32 %flags)
  %exported = icmp eq i32 %error, 0
  br i1 %exported, label %inspect, label %no
inspect:
  %readonly.at = getelementptr %View, ptr %view, i64 0, i32 4
  %rank.at = getelementptr %View, ptr %view, i64 0, i32 5
  %format.at = getelementptr %View, ptr %view, i64 0, i32 6
  %shape.at = getelementptr %View, ptr %view, i64 0, i32 7
  %strides.at = getelementptr %View, ptr %view, i64 0, i32 8
  %readonly = load i32, ptr %readonly.at
  %rank = load i32, ptr %rank.at
  %own.format = load ptr, ptr %format.at
  %format = select i1 %is.untyped, ptr @no_arguments, ptr %own.format
  %shape = load ptr, ptr %shape.at
  %strides = load ptr, ptr %strides.at
  %wide.rank = zext i32 %rank to i64
  %right.rank = icmp eq i64 %wide.rank, %kind
  %has.format = icmp ne ptr %format, null
  %has.strides = icmp ne ptr %strides, null
  %no.axes = icmp eq i32 %rank, 0
  %has.axes = or i1 %has.strides, %no.axes
  %complete = and i1 %has.format, %has.axes
  %usable = and i1 %right.rank, %complete
  br i1 %usable, label %describe, label %no
describe:
  call ptr @strncpy(ptr %cursor, ptr %format, i64 8)
  %writability = zext i32 %readonly to i64
  %flag = select i1 %is.tensor, i64 2, i64 %writability
  store i64 %flag, ptr %second
  %bytes = mul i64 %kind, 8
  %middle = getelementptr i8, ptr %third, i64 %bytes
  %array.end = getelementptr i8, ptr %middle, i64 %bytes
  call ptr @memcpy(ptr %third, ptr %shape, i64 %bytes)
  call ptr @memcpy(ptr %middle, ptr %strides, i64 %bytes)
  %address = load i64, ptr %view
  br label %record

scalar:
  %type = call ptr @PyObject_Type(ptr %arg)
  call void @Py_DecRef(ptr %type)
  store ptr %type, ptr %cursor
  store i64 0, ptr %second
  %is.integer = icmp eq i64 %kind, -1
  br i1 %is.integer, label %integer, label %float
integer:
  %whole = call i64 @PyLong_AsLongLong(ptr %arg)
  br label %converted
float:
  %real = call double @PyFloat_AsDouble(ptr %arg)
  %bits = bitcast double %real to i64
  br label %converted
converted:
  %number = phi i64 [ %whole, %integer ], [ %bits, %float ]
  %exception = call ptr @PyErr_Occurred()
  %is.number = icmp eq ptr %exception, null
  br i1 %is.number, label %record, label %no

record:
  %value = phi i64 [ %address, %describe ], [ %number, %converted ]
  %after = phi ptr [ %array.end, %describe ], [ %third, %converted ]
  %slot = getelementptr i64, ptr %slots, i64 %i
  store i64 %value, ptr %slot
  %next = add i64 %i, 1
  br label %loop
yes:
  ret i1 true
no:
  call void @PyErr_Clear()
  ret i1 false
}

; Fills in a view, with no owner, of a tensor that has memory on the CPU. Its strides count elements.
; Its format is the DLPack code and width as a string, and its length only says that it is not empty.
define internal i1 @view_tensor(ptr %tensor, ptr %view) nounwind {
  %device.at = getelementptr %Tensor, ptr %tensor, i64 0, i32 1
  %rank.at = getelementptr %Tensor, ptr %tensor, i64 0, i32 3
  %dtype.at = getelementptr %Tensor, ptr %tensor, i64 0, i32 4
  %shape.at = getelementptr %Tensor, ptr %tensor, i64 0, i32 5
  %strides.at = getelementptr %Tensor, ptr %tensor, i64 0, i32 6
  %offset.at = getelementptr %Tensor, ptr %tensor, i64 0, i32 7
  %data = load i64, ptr %tensor
  %device = load i32, ptr %device.at
  %rank = load i32, ptr %rank.at
  %dtype = load i32, ptr %dtype.at
  %shape = load ptr, ptr %shape.at
  %strides = load ptr, ptr %strides.at
  %offset = load i64, ptr %offset.at
  %length.to = getelementptr %View, ptr %view, i64 0, i32 2
  %rank.to = getelementptr %View, ptr %view, i64 0, i32 5
  %format.to = getelementptr %View, ptr %view, i64 0, i32 6
  %shape.to = getelementptr %View, ptr %view, i64 0, i32 7
  %strides.to = getelementptr %View, ptr %view, i64 0, i32 8
  %text = getelementptr %View, ptr %view, i64 0, i32 10
  %address = add i64 %data, %offset
  %nonzero.code = add i32 %dtype, 1
  store i64 %address, ptr %view
  store i64 1, ptr %length.to
  store i32 %rank, ptr %rank.to
  store i32 %nonzero.code, ptr %text
  store ptr %text, ptr %format.to
  store ptr %shape, ptr %shape.to
  store ptr %strides, ptr %strides.to
  %on.cpu = icmp eq i32 %device, 1
  %has.memory = icmp ne i64 %data, 0
  %usable = and i1 %on.cpu, %has.memory
  ret i1 %usable
}

; The plan for a key, made in Python if the key is new; or null, with an exception set.
; The caller owns the reference. Without the GIL, another thread could free a borrowed one.
define internal ptr @find_plan(ptr %self, ptr %args, i64 %count, ptr %words, i64 %word.count) nounwind {
entry:
  %plans = call ptr @PyTuple_GetItem(ptr %self, i64 1)
  %bytes = mul i64 %word.count, 8
  %key = call ptr @PyBytes_FromStringAndSize(ptr %words, i64 %bytes)
  %no.memory = icmp eq ptr %key, null
  br i1 %no.memory, label %fail, label %look
look:
  %known = call ptr @PyObject_GetItem(ptr %plans, ptr %key)
  %is.new = icmp eq ptr %known, null
  br i1 %is.new, label %ask, label %found
ask:
  call void @PyErr_Clear()
  %planner = call ptr @PyTuple_GetItem(ptr %self, i64 2)
  %with.key = add i64 %count, 1
  %list = alloca ptr, i64 %with.key
  %rest = getelementptr ptr, ptr %list, i64 1
  %arg.bytes = mul i64 %count, 8
  store ptr %key, ptr %list
  call ptr @memcpy(ptr %rest, ptr %args, i64 %arg.bytes)
  %made = call ptr @PyObject_Vectorcall(ptr %planner, ptr %list, i64 %with.key, ptr null)
  %refused = icmp eq ptr %made, null
  br i1 %refused, label %fail, label %remember
remember:
  %error = call i32 @PyDict_SetItem(ptr %plans, ptr %key, ptr %made)
  %stored = icmp eq i32 %error, 0
  br i1 %stored, label %found, label %drop
drop:
  call void @Py_DecRef(ptr %made)
  br label %fail
found:
  %plan = phi ptr [ %known, %look ], [ %made, %remember ]
  call void @Py_DecRef(ptr %key)
  ret ptr %plan
fail:
  call void @Py_DecRef(ptr %key)
  ret ptr null
}

; Whether every argument obeys its rule. It also moves each array's slot back by its offset.
define internal i1 @apply_rules(ptr %plan, i64 %count, ptr %hints, ptr %views, ptr %slots) nounwind {
entry:
  br label %loop
loop:
  %i = phi i64 [ 0, %entry ], [ %next, %scalar ], [ %next, %aligned ], [ %next, %others ]
  %next = add i64 %i, 1
  %finished = icmp eq i64 %i, %count
  br i1 %finished, label %yes, label %argument
argument:
  %rule = getelementptr %Rule, ptr %plan, i64 %i
  %high.at = getelementptr %Rule, ptr %rule, i64 0, i32 1
  %third.at = getelementptr %Rule, ptr %rule, i64 0, i32 2
  %align.at = getelementptr %Rule, ptr %rule, i64 0, i32 3
  %written.at = getelementptr %Rule, ptr %rule, i64 0, i32 4
  %slot = getelementptr i64, ptr %slots, i64 %i
  %low = load i64, ptr %rule
  %high = load i64, ptr %high.at
  %third = load i64, ptr %third.at
  %align = load i64, ptr %align.at
  %value = load i64, ptr %slot
  %is.scalar = icmp eq i64 %align, 0
  br i1 %is.scalar, label %scalar, label %array
scalar:
  %masked = and i64 %value, %third
  %not.low = icmp sge i64 %masked, %low
  %not.high = icmp sle i64 %masked, %high
  %in.range = and i1 %not.low, %not.high
  br i1 %in.range, label %loop, label %no
array:
  %data = sub i64 %value, %third
  store i64 %data, ptr %slot
  %past = urem i64 %value, %align
  %is.aligned = icmp eq i64 %past, 0
  %begin = add i64 %value, %low
  %end = add i64 %value, %high
  %hint.at = getelementptr i64, ptr %hints, i64 %i
  %hint = load i64, ptr %hint.at
  %is.buffer = icmp sle i64 %hint, 0
  %in.storage = icmp ule i64 %end, %hint
  %is.backed = or i1 %is.buffer, %in.storage
  %is.placed = and i1 %is.aligned, %is.backed
  br i1 %is.placed, label %aligned, label %no
aligned:
  %written = load i64, ptr %written.at
  %is.output = icmp ne i64 %written, 0
  br i1 %is.output, label %others, label %loop

others:
  %j = phi i64 [ 0, %aligned ], [ %next.j, %other ]
  %seen.all = icmp eq i64 %j, %count
  br i1 %seen.all, label %loop, label %other
other:
  ; A scalar's view is all zeros, so it has no length and overlaps nothing.
  %view = getelementptr %View, ptr %views, i64 %j
  %length.at = getelementptr %View, ptr %view, i64 0, i32 2
  %other.rule = getelementptr %Rule, ptr %plan, i64 %j
  %other.high.at = getelementptr %Rule, ptr %other.rule, i64 0, i32 1
  %address = load i64, ptr %view
  %length = load i64, ptr %length.at
  %other.low = load i64, ptr %other.rule
  %other.high = load i64, ptr %other.high.at
  %other.begin = add i64 %address, %other.low
  %other.end = add i64 %address, %other.high
  %before = icmp ule i64 %other.end, %begin
  %after = icmp uge i64 %other.begin, %end
  %empty = icmp eq i64 %length, 0
  %itself = icmp eq i64 %i, %j
  %apart = or i1 %before, %after
  %exempt = or i1 %empty, %itself
  %harmless = or i1 %apart, %exempt
  %next.j = add i64 %j, 1
  br i1 %harmless, label %others, label %no
yes:
  ret i1 true
no:
  ret i1 false
}

; Runs the packed function. A failure or a result is left to Python to put into words.
define internal ptr @run(ptr %self, ptr %header, ptr %slots) nounwind {
entry:
  %outcome = alloca %Outcome
  store %Outcome zeroinitializer, ptr %outcome
  %keeps.gil.at = getelementptr %Header, ptr %header, i64 0, i32 4
  %has.result.at = getelementptr %Header, ptr %header, i64 0, i32 5
  %function = load ptr, ptr %header
  %keeps.gil = load i64, ptr %keeps.gil.at
  %is.brief = icmp ne i64 %keeps.gil, 0
  br i1 %is.brief, label %with.gil, label %without.gil
with.gil:
  %brief.status = call i32 %function(ptr %outcome, ptr %slots)
  br label %ran
without.gil:
  %thread = call ptr @PyEval_SaveThread()
  %long.status = call i32 %function(ptr %outcome, ptr %slots)
  call void @PyEval_RestoreThread(ptr %thread)
  br label %ran
ran:
  %status = phi i32 [ %brief.status, %with.gil ], [ %long.status, %without.gil ]
  %has.result = load i32, ptr %has.result.at
  %news = or i32 %status, %has.result
  %quiet = icmp eq i32 %news, 0
  br i1 %quiet, label %none, label %report
none:
  %None = call ptr (ptr, ...) @Py_BuildValue(ptr @no_arguments)
  ret ptr %None
report:
  %bytes = call ptr @PyBytes_FromStringAndSize(ptr %outcome, i64 40)
  %no.memory = icmp eq ptr %bytes, null
  br i1 %no.memory, label %fail, label %finish
finish:
  store ptr %bytes, ptr %outcome ; It now serves as the list of one argument.
  %finisher = call ptr @PyTuple_GetItem(ptr %self, i64 4)
  %result = call ptr @PyObject_Vectorcall(ptr %finisher, ptr %outcome, i64 1, ptr null)
  call void @Py_DecRef(ptr %bytes)
  ret ptr %result
fail:
  ret ptr null
}

define internal void @release_views(ptr %views, i64 %count) nounwind {
entry:
  br label %loop
loop:
  %i = phi i64 [ 0, %entry ], [ %next, %release ]
  %finished = icmp eq i64 %i, %count
  br i1 %finished, label %done, label %release
release:
  %view = getelementptr %View, ptr %views, i64 %i
  call void @PyBuffer_Release(ptr %view) ; It passes over a view that was never filled in.
  %next = add i64 %i, 1
  br label %loop
done:
  ret void
}
