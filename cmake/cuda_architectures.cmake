# Chooses the GPUs to compile for. Architectures are numbers, such as 90 for sm_90.

# Sets `result` to the architectures of this machine's cards that are sm_80 or later.
function(deltakern_find_cards result)
  execute_process(COMMAND nvidia-smi --query-gpu=compute_cap --format=csv,noheader
    RESULT_VARIABLE failed OUTPUT_VARIABLE listing ERROR_QUIET)
  set(cards "")
  if(NOT failed)
    string(REPLACE "." "" listing "${listing}")
    string(REGEX MATCHALL "[0-9]+" cards "${listing}")
    list(FILTER cards EXCLUDE REGEX "^[1-7].$")
  endif()
  set(${result} "${cards}" PARENT_SCOPE)
endfunction()

# Sets `result` to the rising architectures that `request` stands for, given those that nvcc knows.
function(deltakern_choose_architectures result request known)
  string(REPLACE "," ";" wanted "${request}")
  if(request MATCHES "^(native)?$")
    deltakern_find_cards(wanted)
    if(request STREQUAL "native" AND NOT wanted)
      message(FATAL_ERROR
        "DELTAKERN_CUDA_ARCHITECTURES is native, but nvidia-smi lists no card of sm_80 or later")
    endif()
    set(unknown ${wanted})
    list(REMOVE_ITEM unknown ${known})
    if(unknown OR NOT wanted)  # A card that is newer than the toolkit runs the PTX.
      set(wanted all)
    endif()
  endif()
  if(wanted STREQUAL "all")
    # A binary also runs on the later cards of its family, as 80's does on 86 and 89.
    set(wanted "")
    foreach(architecture 80 90 100 120)
      if(architecture IN_LIST known)
        list(APPEND wanted ${architecture})
      endif()
    endforeach()
  endif()
  foreach(architecture IN LISTS wanted)
    if(NOT architecture IN_LIST known OR architecture LESS 80)
      message(FATAL_ERROR
        "DELTAKERN_CUDA_ARCHITECTURES: ${architecture} must be at least 80 and one of ${known}")
    endif()
  endforeach()
  list(REMOVE_DUPLICATES wanted)
  list(SORT wanted COMPARE NATURAL)
  set(${result} ${wanted} PARENT_SCOPE)
endfunction()

# Sets `result` to nvcc's options for the rising `architectures`. The sources only ask whether a card
# is sm_90 or later, so two forms of PTX serve them all. The later one is kept, for other cards.
function(deltakern_gencode result architectures)
  foreach(architecture IN LISTS architectures)
    set(ptx compute_80)
    if(architecture GREATER_EQUAL 90)
      set(ptx compute_90)
    endif()
    list(APPEND options -gencode=arch=${ptx},code=sm_${architecture})
  endforeach()
  set(${result} ${options} -gencode=arch=${ptx},code=${ptx} PARENT_SCOPE)
endfunction()
