package fr.limsi.wapiti;

/** The native methods that GROBID calls. GROBID has its own class of this name. */
public final class WapitiJNI {
    private WapitiJNI() {}

    public static native long loadModel(String arguments);

    public static native String labelFromModel(long handle, String rows);

    public static native void freeModel(long handle);

    public static native int runWapiti(String arguments);
}
