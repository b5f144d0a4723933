; A little drawing library, as `clang -Oz` would hand it to the optimiser.
; `internal` is C's static, and `linkonce_odr` is C++'s inline: both go once nothing calls them.

target triple = "x86_64-unknown-linux-gnu"

declare void @put_pixel(i32, i32, i32)
declare void @report(i32, i32)

define internal i32 @clamp(i32 %value, i32 %most) #0 {
  %low = icmp slt i32 %value, 0
  %raised = select i1 %low, i32 0, i32 %value
  %high = icmp sgt i32 %raised, %most
  %result = select i1 %high, i32 %most, i32 %raised
  ret i32 %result
}

define internal void @plot(i32 %x, i32 %y, i32 %colour) #0 {
  %column = call i32 @clamp(i32 %x, i32 639)
  %row = call i32 @clamp(i32 %y, i32 479)
  call void @put_pixel(i32 %column, i32 %row, i32 %colour)
  ret void
}

define linkonce_odr i32 @blend(i32 %under, i32 %over, i32 %alpha) #0 {
  %rest = sub i32 256, %alpha
  %a = and i32 %under, 16711935
  %b = and i32 %over, 16711935
  %a.part = mul i32 %a, %rest
  %b.part = mul i32 %b, %alpha
  %sum = add i32 %a.part, %b.part
  %scaled = lshr i32 %sum, 8
  %result = and i32 %scaled, 16711935
  ret i32 %result
}

define linkonce_odr void @span(i32 %left, i32 %right, i32 %y, i32 %colour) #0 {
entry:
  br label %test
test:
  %x = phi i32 [ %left, %entry ], [ %next, %draw ]
  %more = icmp slt i32 %x, %right
  br i1 %more, label %draw, label %done
draw:
  call void @plot(i32 %x, i32 %y, i32 %colour)
  %next = add i32 %x, 1
  br label %test
done:
  ret void
}

define linkonce_odr void @check(i32 %first, i32 %last) #0 {
entry:
  %backwards = icmp sgt i32 %first, %last
  br i1 %backwards, label %complain, label %done
complain:
  %excess = sub i32 %first, %last
  call void @report(i32 22, i32 %excess)
  call void @report(i32 %first, i32 %last)
  br label %done
done:
  ret void
}

define void @underline(i32 %left, i32 %right, i32 %y) #0 {
  call void @check(i32 %left, i32 %right)
  %colour = call i32 @blend(i32 16777215, i32 255, i32 %y)
  call void @span(i32 %left, i32 %right, i32 %y, i32 %colour)
  ret void
}

define void @corners(i32 %left, i32 %top, i32 %right, i32 %bottom) #0 {
  call void @check(i32 %top, i32 %bottom)
  call void @plot(i32 %left, i32 %top, i32 0)
  call void @plot(i32 %right, i32 %bottom, i32 0)
  ret void
}

attributes #0 = { minsize optsize nounwind }
